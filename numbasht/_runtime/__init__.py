"""From a call and an array to launches: the device, the tables, the checks and the replay."""

"""Where a backend runs: on a device, or in emulation of one."""

"""What every floor stands on: launching, faults, files, clocks and torch's private names."""

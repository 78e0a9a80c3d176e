"""This machine: its processor, devices, locks and toolchains."""

"""The kernel that `tirx-prof doctor` builds with probes, in the script of each TVM package."""

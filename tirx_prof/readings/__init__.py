"""What the hardware's counters and its sampler read. Needs neither CUPTI nor TVM."""

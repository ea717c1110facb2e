"""Sets of metrics that answer one question each, with a short label for every metric."""

_OF_PEAK = "avg.pct_of_peak_sustained_elapsed"
_DURATION = {"gpu__time_duration.sum": "duration"}
_TENSOR_BUSY = {f"sm__pipe_tensor_cycles_active.{_OF_PEAK}": "tensor cores busy"}
DRAM_BYTES = {"dram__bytes_read.sum": "DRAM read", "dram__bytes_write.sum": "DRAM written"}
_STALL_REASONS = (
    "barrier branch_resolving dispatch_stall drain gmma imc_miss lg_throttle long_scoreboard "
    "math_pipe_throttle membar mio_throttle misc no_instruction not_selected short_scoreboard "
    "sleeping tex_throttle wait"
)

DEFAULT_PRESET = "speed-of-light"
PRESETS: dict[str, dict[str, str]] = {
    DEFAULT_PRESET: {
        **_DURATION,
        f"sm__throughput.{_OF_PEAK}": "compute, of peak",
        f"gpu__compute_memory_throughput.{_OF_PEAK}": "memory, of peak",
        **_TENSOR_BUSY,
        f"l1tex__throughput.{_OF_PEAK}": "L1 and shared, of peak",
        f"lts__throughput.{_OF_PEAK}": "L2, of peak",
        f"gpu__dram_throughput.{_OF_PEAK}": "DRAM, of peak",
        **DRAM_BYTES,
        "smsp__inst_executed.sum": "warp instructions",
    },
    "memory": {
        **_DURATION,
        **DRAM_BYTES,
        "dram__bytes.sum.per_second": "DRAM rate",
        "lts__t_bytes.sum": "L2 traffic",
        "lts__t_sector_hit_rate.pct": "L2 hits",
        "l1tex__t_sector_hit_rate.pct": "L1 hits",
        "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum": "global load requests",
        "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum": "their 32-byte sectors",
        "l1tex__t_sectors_pipe_lsu_mem_local_op_ld.sum": "local sectors read",
        "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum": "shared wavefronts",
        "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum": "shared bank conflicts",
    },
    "tensor": {
        **_DURATION,
        **_TENSOR_BUSY,
        "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active": "while the SM has work",
        f"sm__pipe_tensor_cycles_active.{_OF_PEAK.replace('avg', 'max')}": "on the busiest SM",
        "sm__inst_executed_pipe_tensor.sum": "tensor instructions",
        "smsp__inst_executed.sum": "warp instructions",
    },
    "occupancy": {
        "sm__warps_active.avg.pct_of_peak_sustained_active": "achieved occupancy",
        "sm__warps_active.avg.per_cycle_active": "warps on an SM",
        "smsp__warps_eligible.avg.per_cycle_active": "ready warps a scheduler",
        "smsp__issue_active.avg.pct_of_peak_sustained_active": "issue slots used",
        f"sm__cycles_active.{_OF_PEAK}": "time with work, an SM",
        "sm__ctas_launched.sum": "blocks",
    },
    "stalls": {
        f"smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio": reason
        for reason in _STALL_REASONS.split()
    },
}

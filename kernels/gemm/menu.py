"""The twelve configs that `linear` chooses among."""

import functools
from dataclasses import replace

from tirx_prof.kernels.gemm.config import H100_SM_COUNT, Config, Form, Problem
from tirx_prof.kernels.gemm.model import estimate_us
from tirx_prof.kernels.gemm.space import buildable

# A search found these, for the least modelled loss on transformer layers and random shapes.
_TILINGS = (
    Config(tile_m=64, tile_n=48, split=4),
    Config(tile_m=64, tile_n=64, split=2),
    *(Config(tile_m=64, tile_n=width) for width in (64, 128)),
    *(Config(tile_n=width) for width in (96, 160, 192, 256)),
    Config(tile_m=192, tile_n=192),
    *(Config(tile_n=width, swap=True) for width in (224, 232)),
    Config(tile_n=240, cluster=2, swap=True),
)


@functools.cache
def menu_for(dtype: str, form: Form) -> tuple[Config, ...]:
    """The menu's configs for a type and a form. They are the same for all sizes."""
    configs = (replace(it, dtype=dtype, form=form) for it in _TILINGS)
    return tuple(buildable(configs, is_wide=False, is_deep=True))


def choose_from_menu(problem: Problem, sm_count: int = H100_SM_COUNT) -> Config:
    """The config of the menu that the cost model expects to be fastest for a problem."""
    menu = menu_for(problem.dtype, problem.form)
    return min(menu, key=lambda config: estimate_us(config, problem, sm_count))

"""The twelve configs that `linear` chooses among."""

import functools

from tirx_prof.kernels.gemm.config import H100_SM_COUNT, Config, Form, Problem
from tirx_prof.kernels.gemm.model import estimate_us
from tirx_prof.kernels.gemm.space import filled

# Each is a tile_m, a tile_n, a cluster and a split. A local search over the space found them, for
# the least mean loss by the cost model on transformer layers of ten widths and on random shapes.
_TILINGS = {
    *((64, width, 1, split) for width, split in ((32, 4), (64, 2), (64, 4))),
    *((64, width, 1, 1) for width in (48, 96, 128, 192)),
    *((128, width, 1, 1) for width in (144, 192, 224, 256)),
    (128, 240, 2, 1),
}


@functools.cache
def menu_for(dtype: str, form: Form) -> tuple[Config, ...]:
    """The menu's configs for a type and a form. They are the same for all sizes."""
    plain = (Config(dtype, n, cluster=c, tile_m=m, split=s, form=form) for m, n, c, s in _TILINGS)
    return tuple(it for config in plain if not (it := filled(config, is_deep=True)).flaw())


def choose_from_menu(problem: Problem, sm_count: int = H100_SM_COUNT) -> Config:
    """The config of the menu that the cost model expects to be fastest for a problem."""
    menu = menu_for(problem.dtype, problem.form)
    return min(menu, key=lambda config: estimate_us(config, problem, sm_count))

"""Made-up timelines of a tcgen05 GEMM. No GPU has recorded them: they come from a model.

A loader fills a ring of stages, an issuer starts each stage's MMAs, which run in order without it,
and an epilogue reads each tile's accumulator. One cycle is one nanosecond.
"""

import collections
from dataclasses import dataclass

import numpy as np

import tirx_prof as tp
from tirx_prof.capture.layouts import BEGIN, END, INSTANT, KIND_BITS
from tirx_prof.capture.model import DeviceInfo, Lanes, Launch, Records, Trace, Values
from tirx_prof.capture.places import AT_OWN, AT_PEER, Group, Place, SiteKind, Work
from tirx_prof.support.frames import Frame

FULL, EMPTY, ACCUMULATOR_FULL, ACCUMULATOR_EMPTY = 0, 16, 32, 48  # the first barrier of each ring
LOADER, ISSUER, READER = range(3)
WAITS = ("empty.wait", "full.wait", "acc_empty.wait", "acc_full.wait")
ARRIVALS = ("full.expect", "empty.commit", "acc_full.commit", "acc_empty.arrive")
PASS_NS = 30


@dataclass(frozen=True)
class Gemm:
    stages: int = 6
    accumulators: int = 2
    tiles: tuple[int, ...] = (8, 8)  # of each block
    k_tiles: int = 32
    mma_ns: int = 400
    latency_ns: int = 1000
    loader_ns: int = 50
    epilogue_ns: int = 2000
    in_pairs: bool = False  # the odd block's epilogue is the slow one
    reader: str = "epilogue"

    def block(self, tiles):
        """The records of a block's or pair's lanes, and when it ends."""
        lanes, now = collections.defaultdict(list), collections.defaultdict(lambda: 200)
        opens, cores_ns = collections.defaultdict(int), 0
        sides = range(1 + self.in_pairs)

        def wait(lane, region, barrier):
            end = max(now[lane], opens[barrier]) + PASS_NS
            lanes[lane] += [(region, BEGIN, now[lane], barrier), (region, END, end, None)]
            now[lane] = end

        def arrive(lane, region, barrier, targets, after_ns):
            now[lane] += after_ns
            lanes[lane].append((region, INSTANT, now[lane], barrier | targets * self.in_pairs))
            return now[lane]

        issuer, both = (0, ISSUER), AT_OWN | AT_PEER
        for tile in range(tiles):
            accumulator = tile % self.accumulators
            wait(issuer, "acc_empty.wait", ACCUMULATOR_EMPTY + accumulator)
            for step in range(tile * self.k_tiles, (tile + 1) * self.k_tiles):
                stage = step % self.stages
                for side in sides:
                    loader, to_leader = (side, LOADER), AT_PEER if side else AT_OWN
                    wait(loader, "empty.wait", EMPTY + stage)
                    asked = arrive(loader, "full.expect", FULL + stage, to_leader, self.loader_ns)
                opens[FULL + stage] = asked + self.latency_ns
                wait(issuer, "full.wait", FULL + stage)
                issued = arrive(issuer, "empty.commit", EMPTY + stage, both, 40)
                opens[EMPTY + stage] = cores_ns = max(cores_ns, issued) + self.mma_ns
            arrive(issuer, "acc_full.commit", ACCUMULATOR_FULL + accumulator, both, 10)
            opens[ACCUMULATOR_FULL + accumulator] = cores_ns
            for side in sides:
                reader, barrier = (side, READER), ACCUMULATOR_EMPTY + accumulator
                wait(reader, "acc_full.wait", ACCUMULATOR_FULL + accumulator)
                took_ns = self.epilogue_ns - 500 * (self.in_pairs and not side)
                to_leader = AT_PEER if side else AT_OWN
                opens[barrier] = arrive(reader, "acc_empty.arrive", barrier, to_leader, took_ns)
        return lanes, max(now.values()) + 100

    @property
    def time_ns(self):
        return self.block(max(self.tiles))[1]

    def capture(self, arrivals=True):
        regions, rows, lanes = (*WAITS, *ARRIVALS), [], []
        for number, tiles in enumerate(self.tiles):
            records, end_ns = self.block(tiles)
            for side in range(1 + self.in_pairs):
                for group in range(3):
                    own = [it for it in records[side, group] if arrivals or it[1] != INSTANT]
                    lanes.append((number * (1 + self.in_pairs) + side, group, end_ns, len(own)))
                    rows += own
        block, group, end_ns, counts = np.array(lanes).T
        tag = [regions.index(region) << KIND_BITS | kind for region, kind, _, _ in rows]
        time_ns = [it[2] for it in rows]
        valued = [index for index, it in enumerate(rows) if it[3] is not None]
        arrival = SiteKind.PAIR_ARRIVAL if self.in_pairs else SiteKind.MBARRIER_ARRIVAL
        places = tuple(
            Place(
                name,
                SiteKind.MBARRIER if name in WAITS else arrival,
                (Frame("made_up.py", line, name),),
                automatic=True,
                drains=name in WAITS or "commit" in name,
            )
            for line, name in enumerate(regions, 1)
        )
        work = ((Work.LOADS,), (Work.MMA, Work.ISSUES), (Work.STORES, Work.READS_TMEM))
        groups = tuple(Group(32 * index, own) for index, own in enumerate(work))
        blocks = int(block.max()) + 1
        columns = {"block": block, "sm": block, "group": group, "role": group, "records": counts}
        trace = Trace(
            layout="managed",
            mode="trace",
            regions=regions,
            roles=("loader", "MMA issuer", self.reader),
            launches=(Launch("made_up_kernel", blocks, "lane", groups=groups),),
            lanes=Lanes.of(len(lanes), end_ns=end_ns, cycles=end_ns, **columns),
            records=Records.of(len(rows), tag=tag, time_ns=time_ns, cycles=time_ns),
            values=Values.of(len(valued), record=valued, value=[rows[it][3] for it in valued]),
            places=places,
            card=DeviceInfo("made up", blocks, 0),
        )
        return tp.Capture(trace)

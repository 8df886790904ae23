"""Step 1: Z -> tau tau and Z -> qq at the Z pole with Pythia 8, one hemisphere per record.

A record is a line "event hemisphere channel visible_energy cos_theta n" followed by n lines
"pdg px py pz x y z" (GeV, mm).
"""

import argparse
import math
import random
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

import pythia8mc
from output import new_file

# Keyed by the sorted |PDG id| of the tau's daughters, without its neutrino and radiated photons.
CHANNELS = {
    (11, 12): 0,
    (13, 14): 1,
    (211,): 2,
    (111, 211): 3,
    (111, 111, 211): 4,
    (211, 211, 211): 5,
    (111, 211, 211, 211): 6,
}
JET, OTHER = 7, 8
TAU, TAU_NEUTRINO, PHOTON = 15, 16, 22
NEUTRINOS = {12, 14, 16}
HARD_OUTGOING_STATUS = 23
MAX_COS_THETA = 0.85
MAX_SEED = 900_000_000 - 1  # Pythia's limit, less one because the jet generator takes seed + 1


def make_generator(z_daughters: str, seed: int) -> pythia8mc.Pythia:
    pythia = pythia8mc.Pythia("", False)
    for setting in (
        "Print:quiet = on",
        "Beams:idA = 11",
        "Beams:idB = -11",
        "Beams:eCM = 91.188",
        "PDF:lepton = off",  # no initial-state radiation, so the Z is at rest
        "WeakSingleBoson:ffbar2gmZ = on",
        "23:onMode = off",
        f"23:onIfAny = {z_daughters}",
        "Random:setSeed = on",
        f"Random:seed = {seed}",
    ):
        pythia.readString(setting)
    return pythia


def channel_of(pdg_ids: Iterable[int]) -> int:
    daughters = sorted(abs(pdg) for pdg in pdg_ids if abs(pdg) not in (TAU_NEUTRINO, PHOTON))
    return CHANNELS.get(tuple(daughters), OTHER)


def equalise_branching_fractions(pythia: pythia8mc.Pythia) -> None:
    tau = pythia.particleData.particleDataEntryPtr(TAU)
    for index in range(tau.sizeChannels()):
        mode = tau.channel(index)
        products = [mode.product(i) for i in range(mode.multiplicity())]
        # A mode that lists a photon would give its channel a second share.
        wanted = PHOTON not in products and channel_of(products) != OTHER
        pythia.readString(f"{TAU}:{index}:bRatio = {1 / len(CHANNELS) if wanted else 0}")


def hemispheres(event: pythia8mc.Event, is_tau_pair: bool) -> Iterator[tuple[int, list[pythia8mc.Particle]]]:
    """Yield (channel, visible particles) for each side of the event."""
    visible = [p for p in event if p.isFinal() and p.idAbs() not in NEUTRINOS]
    if is_tau_pair:
        # Pythia copies a tau each time it radiates; only the last copy has the decay products.
        taus = [p for p in event if p.idAbs() == TAU and p.iBotCopyId() == p.index()][:2]
        channels = [channel_of(event[i].id() for i in tau.daughterList()) for tau in taus]
        axis = taus[0]
    else:
        channels = [JET, JET]
        axis = next(p for p in event if p.statusAbs() == HARD_OUTGOING_STATUS)

    def along_axis(p: pythia8mc.Particle) -> float:
        return p.px() * axis.px() + p.py() * axis.py() + p.pz() * axis.pz()

    for sign, channel in zip((1, -1), channels, strict=True):
        yield channel, [p for p in visible if sign * along_axis(p) > 0]


def cos_theta_of(particles: list[pythia8mc.Particle]) -> float:
    px = sum(p.px() for p in particles)
    py = sum(p.py() for p in particles)
    pz = sum(p.pz() for p in particles)
    return pz / math.hypot(px, py, pz)


def generate(balanced: bool, records: int, seed: int, out: TextIO) -> Counter[int]:
    """Write whole events until there are enough records; return the number in each channel."""
    taus, jets = make_generator("15", seed), make_generator("1 2 3 4 5", seed + 1)
    if balanced:
        equalise_branching_fractions(taus)
    if not (taus.init() and jets.init()):
        raise ValueError("Pythia rejected its settings")
    rng = random.Random(seed)
    written: Counter[int] = Counter()
    event_number = 0
    while written.total() < records:
        source = jets if balanced and rng.random() < 1 / (len(CHANNELS) + 1) else taus
        if not source.next():
            continue
        event_number += 1
        for side, (channel, particles) in enumerate(hemispheres(source.event, source is taus)):
            if not particles or abs(cos_theta := cos_theta_of(particles)) > MAX_COS_THETA:
                continue
            written[channel] += 1
            energy = sum(p.e() for p in particles)
            print(event_number, side, channel, f"{energy:.4f} {cos_theta:.4f}", len(particles), file=out)
            for p in particles:
                values = (p.px(), p.py(), p.pz(), p.xProd(), p.yProd(), p.zProd())
                print(p.id(), *(f"{value:.6g}" for value in values), file=out)
    return written


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mix", choices=("balanced", "physical"), help="equal shares, or real tau fractions")
    parser.add_argument("records", type=int, help="hemispheres to write; the last event may add one more")
    parser.add_argument("seed", type=int, help=f"1 to {MAX_SEED}")
    parser.add_argument("out", type=Path, help="text file to create")
    args = parser.parse_args()
    if args.records < 1:
        parser.error("records must be at least 1")
    if not 1 <= args.seed <= MAX_SEED:  # Pythia takes 0 to mean the clock
        parser.error(f"seed must be from 1 to {MAX_SEED}")
    try:
        with new_file(args.out) as partial, partial.open("w") as out:
            written = generate(args.mix == "balanced", args.records, args.seed, out)
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")
    print("records by channel:", dict(sorted(written.items())), file=sys.stderr)


if __name__ == "__main__":
    main()

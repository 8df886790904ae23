# A larger model with pair features, on all five files of the reference sample.
# Only two of them are in data/: point data.files at your copy, or remake it with data/recipe.
output: runs/full
seed: 1

data:
  files: ../shared/tau-sample/balanced_*.root
  tree: taus
  event_id: [run, event]
  label: channel
  observers: [true_energy, true_cos_theta]
  split: {validation: 0.05, calibration: 0.06, test: 0.1}

channels:
  e: 0
  mu: 1
  pi: 2
  pi_pi0: 3
  pi_2pi0: 4
  three_pi: 5
  three_pi_pi0: 6
  qq: 7

points:
  define:
    # Angles from the shower's axis, in radians.
    theta0: mean(hit_theta, hit_s**2)
    phi0: circular_mean(hit_phi, hit_s**2)
    u: hit_theta - theta0
    v: delta_phi(hit_phi, phi0) * sin(theta0)
  coordinates: [u, v]
  features:
    - asinh(u / 0.03)
    - asinh(v / 0.03)
    - log(hypot(u, v) + 0.003)
    - log(hit_s)
    - log1p(hit_c)
    - log(hit_s / sum(hit_s))
    - (4 * hit_c - hit_s) / (4 * hit_c + hit_s)  # near 0 for an electromagnetic shower
    - asinh(hit_time - 17.5)
  pairs: {energy: hit_s, direction: [u, v]}
  sort_by: hit_s
  max: 192

event_features:
  - log(sum(hit_s))
  - log1p(sum(hit_c))
  - log(count(hit_s))
  - sin(theta0)

model:
  widths: [48, 48, 48, 48]
  fused_width: 96
  head: [96]

training:
  epochs: 24
  keep: best
  augment:
    flip: [u, v]
    drop_points: 0.05

# How the detector may differ from its simulation. `strength` is sigma times a standard normal number.
systematics:
  light_yield:
    sigma: 0.1
    keep: hit_s * (1 + strength) >= 10  # the readout threshold
    set:
      hit_s: hit_s * (1 + strength)
      hit_c: hit_c * (1 + strength)
  smeared_time:
    sigma: 0.1  # ns
    one_sided: true
    set:
      hit_time: hit_time + strength * normal(event, hit_theta, hit_phi)
  dead_cells:
    sigma: 0.01
    one_sided: true
    keep: uniform(hit_theta, hit_phi) >= strength  # the same cells in every event

report:
  heading: Z → ττ and qq̄, simplified dual-readout calorimeter
  titles:
    e: eνν
    mu: μνν
    pi: πν
    pi_pi0: ππ⁰ν
    pi_2pi0: π2π⁰ν
    three_pi: 3πν
    three_pi_pi0: 3ππ⁰ν
    qq: qq̄

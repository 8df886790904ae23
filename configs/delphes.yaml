# Delphes: each jet, from the energy-flow tracks within 0.4 of it. The output has lists that line up with Jet.*.
output: runs/delphes

data:
  files: delphes/*.root
  tree: Delphes
  event_id: Event.Number
  objects: Jet.*
  # Parton flavour. In a sample with taus, Jet.TauTag from a card with a perfect tagger gives tau against jet.
  label: Jet.Flavor
  weight: Event.Weight[0]
  observers: Jet.PT

channels:
  quark: [1, 2, 3, 4, 5]
  gluon: 21

points:
  define:
    d_eta: EFlowTrack.Eta - Jet.Eta
    d_phi: delta_phi(EFlowTrack.Phi, Jet.Phi)
  # Jet.Constituents holds references, which uproot cannot follow; a cone takes its place.
  cut: EFlowTrack.PT > 0 && hypot(d_eta, d_phi) < 0.4
  coordinates: [d_eta, d_phi]
  features:
    - d_eta
    - d_phi
    - log(EFlowTrack.PT)
    - log(EFlowTrack.PT / Jet.PT)
    - EFlowTrack.Charge
  sort_by: EFlowTrack.PT
  max: 64

event_features: log(Jet.PT)

# EDM4hep full simulation: each event, from its hits in the electromagnetic barrel. One class for each folder.
output: runs/edm4hep

data:
  files:
    - {files: edm4hep/tau/*.root, channel: tau}
    - {files: edm4hep/jet/*.root, channel: jet}
  tree: events
  event_id: [EventHeader.runNumber, EventHeader.eventNumber]

channels: [tau, jet]

points:
  define:
    energy: ECALBarrel.energy
    radius: hypot(ECALBarrel.position.x, ECALBarrel.position.y)
    theta: atan2(radius, ECALBarrel.position.z)
    phi: atan2(ECALBarrel.position.y, ECALBarrel.position.x)
    u: theta - mean(theta, energy**2)
    v: delta_phi(phi, circular_mean(phi, energy**2)) * sin(theta)
  cut: energy > 0
  coordinates: [u, v]
  features:
    - asinh(u / 0.03)
    - asinh(v / 0.03)
    - log(radius)
    - log(energy)
    - log(energy / sum(energy))
    - asinh(ECALBarrel.time)
  sort_by: energy
  max: 512

event_features: log(sum(energy))

training:
  augment:
    flip: [u, v]

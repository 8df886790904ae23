// Step 2: Geant4 showers in a simplified dual-readout calorimeter.
//
// The output is all float32. Each record is {event, hemisphere, channel, energy, cos_theta, n}
// followed by n cells {cell id, scintillation MeV, Cherenkov MeV, arrival time ns}.
#include <G4Box.hh>
#include <G4Event.hh>
#include <G4FieldManager.hh>
#include <G4LogicalVolume.hh>
#include <G4NistManager.hh>
#include <G4Orb.hh>
#include <G4PVPlacement.hh>
#include <G4PhysListFactory.hh>
#include <G4RunManager.hh>
#include <G4Step.hh>
#include <G4SystemOfUnits.hh>
#include <G4UniformMagField.hh>
#include <G4UserEventAction.hh>
#include <G4UserSteppingAction.hh>
#include <G4VUserDetectorConstruction.hh>
#include <G4VUserPrimaryGeneratorAction.hh>
#include <Randomize.hh>
#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

namespace {

constexpr double kTrackerRadius = 2.1 * m;
constexpr double kCoilThickness = 67 * mm;  // 0.75 radiation lengths of aluminium
constexpr double kInnerRadius = 2.5 * m, kOuterRadius = 4.5 * m;
constexpr double kAbsorberDensity = 6.2, kFibreDensity = 1.06;  // g/cm3
constexpr double kRefractiveIndex = 1.49;
constexpr double kBirks = 0.126 * mm / MeV;
constexpr double kTimeLimit = 100 * ns;
constexpr double kPieceLength = 10 * mm;
constexpr double kProductionCut = 5 * mm;
constexpr double kMinCellEnergy = 2 * MeV;  // well below the readout threshold; keeps the file small
constexpr int kPhiCells = 1024;             // must equal PHI_CELLS in digitise.py
constexpr double kPitch = CLHEP::twopi / kPhiCells;

struct Particle {
  int pdg;
  double px, py, pz, x, y, z;  // GeV, mm
};

struct Record {
  std::array<float, 5> truth;  // copied to the output unchanged
  std::vector<Particle> particles;
};

struct Cell {
  double scintillation = 0, cherenkov = 0, weightedTime = 0;
};
using Cells = std::unordered_map<int, Cell>;

template <class... Fields>
bool ReadLine(std::istream& in, Fields&... fields) {
  std::string line, extra;
  // A line without its newline may have lost digits and still parse.
  if (!std::getline(in, line) || in.eof()) return false;
  std::istringstream words(line);
  return (words >> ... >> fields) && !(words >> extra);
}

// Read everything first, so that bad input fails before minutes of simulation.
std::vector<Record> ReadRecords(const std::string& path) {
  std::ifstream in(path);
  if (!in) throw std::runtime_error("cannot open " + path);
  std::vector<Record> records;
  while (in.peek() != EOF) {
    auto& [truth, particles] = records.emplace_back();
    int count = 0;
    bool ok = ReadLine(in, truth[0], truth[1], truth[2], truth[3], truth[4], count) && count > 0;
    for (int i = 0; ok && i < count; ++i) {
      auto& p = particles.emplace_back();
      ok = ReadLine(in, p.pdg, p.px, p.py, p.pz, p.x, p.y, p.z);
    }
    if (!ok)
      throw std::runtime_error(path + " is truncated or malformed in record " +
                               std::to_string(records.size()));
  }
  if (in.bad()) throw std::runtime_error("cannot read " + path);
  if (records.empty()) throw std::runtime_error(path + " is empty");
  return records;
}

// Takes its final name only when complete, so that an interrupted run cannot pass for a short one.
class Output {
 public:
  explicit Output(const std::string& path) : path_(path), partial_(path + ".partial") {
    if (std::filesystem::exists(path_)) throw std::runtime_error(path_ + " already exists");
    file_ = std::fopen(partial_.c_str(), "wbx");
    if (!file_) Fail();
  }
  Output(const Output&) = delete;
  ~Output() {
    if (file_) std::fclose(file_);
    std::remove(partial_.c_str());
  }
  void Write(const std::vector<float>& values) {
    if (std::fwrite(values.data(), sizeof(float), values.size(), file_) != values.size()) Fail();
  }
  void Finish() {
    int status = std::fclose(file_);
    file_ = nullptr;
    if (status != 0) Fail();
    std::filesystem::rename(partial_, path_);
  }

 private:
  [[noreturn]] void Fail() const {
    throw std::runtime_error("cannot write " + partial_ + ": " + std::strerror(errno));
  }
  std::string path_, partial_;
  std::FILE* file_ = nullptr;
};

G4Material* Material(const char* name) { return G4NistManager::Instance()->FindOrBuildMaterial(name); }

G4LogicalVolume* PlaceSphere(G4LogicalVolume* mother, const char* name, double radius, G4Material* material) {
  auto volume = new G4LogicalVolume(new G4Orb(name, radius), material, name);
  new G4PVPlacement(nullptr, {}, volume, name, mother, false, 0);
  return volume;
}

struct Detector : G4VUserDetectorConstruction {
  G4LogicalVolume* calorimeter = nullptr;

  G4VPhysicalVolume* Construct() override {
    auto absorber = new G4Material("CopperAndFibres", kAbsorberDensity * g / cm3, 2);
    absorber->AddMaterial(Material("G4_Cu"), 0.94);
    absorber->AddMaterial(Material("G4_POLYSTYRENE"), 0.06);
    auto vacuum = Material("G4_Galactic");
    auto world = new G4LogicalVolume(new G4Box("world", 5 * m, 5 * m, 5 * m), vacuum, "world");
    // Each sphere hollows out the one before it, which leaves concentric shells.
    calorimeter = PlaceSphere(world, "calorimeter", kOuterRadius, absorber);
    auto gap = PlaceSphere(calorimeter, "gap", kInnerRadius, vacuum);
    auto coil = PlaceSphere(gap, "coil", kTrackerRadius + kCoilThickness, Material("G4_Al"));
    auto tracker = PlaceSphere(coil, "tracker", kTrackerRadius, vacuum);
    tracker->SetFieldManager(new G4FieldManager(new G4UniformMagField(G4ThreeVector(0, 0, 2 * tesla))), true);
    return new G4PVPlacement(nullptr, {}, world, "world", nullptr, false, 0);
  }
};

struct Primaries : G4VUserPrimaryGeneratorAction {
  const std::vector<Record>& records;
  explicit Primaries(const std::vector<Record>& input) : records(input) {}

  void GeneratePrimaries(G4Event* event) override {
    for (const auto& p : records.at(event->GetEventID()).particles) {
      G4ThreeVector origin(p.x * mm, p.y * mm, p.z * mm);
      if (origin.mag() > kOuterRadius) continue;  // Pythia decayed its parent beyond the detector
      auto vertex = new G4PrimaryVertex(origin, origin.mag() / CLHEP::c_light);
      vertex->SetPrimary(new G4PrimaryParticle(p.pdg, p.px * GeV, p.py * GeV, p.pz * GeV));
      event->AddPrimaryVertex(vertex);
    }
  }
};

// Estimates light from deposited energy, which is far cheaper than tracking optical photons.
struct Light : G4UserSteppingAction {
  const Detector& detector;
  Cells& cells;
  Light(const Detector& geometry, Cells& sums) : detector(geometry), cells(sums) {}

  void UserSteppingAction(const G4Step* step) override {
    auto from = step->GetPreStepPoint(), to = step->GetPostStepPoint();
    auto track = step->GetTrack();
    // This saves time on slow neutrons. It is no readout gate: the step itself still counts.
    if (to->GetGlobalTime() > kTimeLimit) track->SetTrackStatus(fStopAndKill);
    double energy = step->GetTotalEnergyDeposit() - step->GetNonIonizingEnergyDeposit();
    if (energy <= 0 || from->GetPhysicalVolume()->GetLogicalVolume() != detector.calorimeter) return;

    int pdg = std::abs(track->GetDefinition()->GetPDGEncoding());
    bool charged = track->GetDefinition()->GetPDGCharge() != 0;
    double length = step->GetStepLength(), scintillation = energy, cherenkov = 0;
    if (pdg == 11 || pdg == 22) {
      cherenkov = energy;  // both signals are calibrated on electromagnetic showers
    } else if (charged && length > 0) {
      // Birks' law, with dE/dx scaled to the fibres' density.
      scintillation /= 1 + kBirks * (energy / length) * (kFibreDensity / kAbsorberDensity);
      // Frank-Tamm yield, relative to a particle at the speed of light.
      double beta = 0.5 * (from->GetBeta() + to->GetBeta()), n2 = kRefractiveIndex * kRefractiveIndex;
      cherenkov = energy * std::max(0.0, (1 - 1 / (beta * beta * n2)) / (1 - 1 / n2));
    } else {
      return;  // nuclear recoils give next to no light
    }

    // A charged step can cross several cells, so spread its light along it.
    int pieces = charged ? 1 + int(length / kPieceLength) : 1;
    for (int i = 0; i < pieces; ++i) {
      double fraction = charged ? (i + G4UniformRand()) / pieces : 1;
      auto at = from->GetPosition() + fraction * (to->GetPosition() - from->GetPosition());
      double fibreDelay = (kOuterRadius - at.mag()) * kRefractiveIndex / CLHEP::c_light;
      double time = from->GetGlobalTime() + fraction * step->GetDeltaTime() + fibreDelay;
      int row = int(at.theta() / kPitch), column = int((at.phi() + CLHEP::pi) / kPitch) % kPhiCells;
      auto& cell = cells[row * kPhiCells + column];
      cell.scintillation += scintillation / pieces;
      cell.cherenkov += cherenkov / pieces;
      cell.weightedTime += time * scintillation / pieces;
    }
  }
};

struct Writer : G4UserEventAction {
  const std::vector<Record>& records;
  Cells& cells;
  Output& output;
  Writer(const std::vector<Record>& input, Cells& sums, Output& file)
      : records(input), cells(sums), output(file) {}

  void EndOfEventAction(const G4Event* event) override {
    const auto& truth = records.at(event->GetEventID()).truth;
    std::vector<float> values(truth.begin(), truth.end());
    values.push_back(0);  // the cell count, filled in below
    for (const auto& [id, cell] : cells) {
      if (cell.scintillation > kMinCellEnergy) {
        values.insert(values.end(), {float(id), float(cell.scintillation), float(cell.cherenkov),
                                     float(cell.weightedTime / cell.scintillation)});
        ++values[truth.size()];
      }
    }
    output.Write(values);
    cells.clear();
  }
};

long ParseSeed(const std::string& text) {
  std::istringstream in(text);
  long seed = 0;
  if (!(in >> seed) || !in.eof() || seed < 1)
    throw std::runtime_error("SEED must be a positive integer, not '" + text + "'");
  return seed;
}

void Simulate(const std::string& physicsList, long seed, const std::vector<Record>& records,
              const std::string& outputPath) {
  Output output(outputPath);
  Cells cells;
  G4Random::setTheSeed(seed);
  // Sequential, because the output depends on the order of draws. Geant4 owns all that it is handed.
  auto run = new G4RunManager;
  auto detector = new Detector;
  run->SetUserInitialization(detector);
  G4PhysListFactory factory(0);
  if (!factory.IsReferencePhysList(physicsList))
    throw std::runtime_error("unknown physics list " + physicsList);
  auto physics = factory.GetReferencePhysList(physicsList);
  physics->SetDefaultCutValue(kProductionCut);
  run->SetUserInitialization(physics);
  run->SetUserAction(new Primaries(records));
  run->SetUserAction(new Light(*detector, cells));
  run->SetUserAction(new Writer(records, cells, output));
  run->Initialize();
  run->BeamOn(int(records.size()));
  output.Finish();
  delete run;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5) {
    std::cerr << "usage: showers PHYSICS_LIST SEED PRIMARIES.txt OUT.bin\n";
    return 2;
  }
  try {
    Simulate(argv[1], ParseSeed(argv[2]), ReadRecords(argv[3]), argv[4]);
  } catch (const std::exception& error) {
    std::cerr << "showers: " << error.what() << '\n';
    return 1;
  }
}

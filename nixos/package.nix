{
  lib,
  stdenv,
  buildPackages,
  rustPlatform,
}:

let
  manifest = (lib.importTOML ../Cargo.toml).package;
in
rustPlatform.buildRustPackage {
  pname = manifest.name;
  inherit (manifest) version;

  # Leaving out the packaging and the guest tests keeps a change to them from rebuilding the agent.
  src = lib.fileset.toSource {
    root = ../.;
    fileset = lib.fileset.unions [
      ../Cargo.lock
      ../Cargo.toml
      ../dist
      ../examples
      ../src
      ../tests
      # Cargo wants every target that the manifest declares to exist.
      ../benches
      ../vm-tests/main.rs
    ];
  };
  cargoLock.lockFile = ../Cargo.lock;

  # The other tests need cgroups, FUSE or QEMU, and a sandbox has none of them.
  cargoTestFlags = [ "--lib" ];

  # Man pages, completions, the unit and the bus policy. The module needs the last two, so a cross
  # build runs the program under an emulator rather than go without.
  postInstall = ''
    ${stdenv.hostPlatform.emulator buildPackages} $out/bin/buildgovernor generate $out
  '';

  meta = {
    inherit (manifest) description;
    license = lib.licenses.mit;
    mainProgram = "buildgovernor";
    platforms = lib.platforms.linux;
  };
}

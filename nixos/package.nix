{
  lib,
  stdenv,
  buildPackages,
  rustPlatform,
}:

let
  manifest = lib.importTOML ../Cargo.toml;
in
rustPlatform.buildRustPackage {
  pname = manifest.package.name;
  inherit (manifest.workspace.package) version;

  # Leaving out the packaging and the guest tests keeps a change to them from rebuilding the agent.
  src = lib.fileset.toSource {
    root = ../.;
    fileset = lib.fileset.unions [
      ../Cargo.lock
      ../Cargo.toml
      ../dist
      ../examples
      ../governor
      ../src
      ../tests
      # Cargo wants every target and member that the manifest declares to exist.
      ../benches
      ../test-kit/Cargo.toml
      ../test-kit/src
      ../vm-tests/main.rs
    ];
  };
  cargoLock.lockFile = ../Cargo.lock;

  # Every crate's unit tests. The others need cgroups, FUSE or QEMU, and a sandbox has none of them.
  cargoTestFlags = [
    "--workspace"
    "--lib"
  ];

  # Man pages, completions, the unit and the bus policy. The module needs the last two, so a cross
  # build runs the program under an emulator rather than go without.
  postInstall = ''
    ${stdenv.hostPlatform.emulator buildPackages} $out/bin/buildgovernor generate $out
  '';

  meta = {
    inherit (manifest.package) description;
    license = lib.licenses.mit;
    mainProgram = "buildgovernor";
    platforms = lib.platforms.linux;
  };
}

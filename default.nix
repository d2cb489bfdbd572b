# The entry without flakes. `nixosModules`, `overlays` and `lib` never evaluate `pkgs`.
{
  pkgs ? import <nixpkgs> { },
}:

{
  buildgovernor = pkgs.callPackage ./nixos/package.nix { };
  lib = import ./nixos/lib.nix;
  nixosModules.default = ./nixos/module.nix;
  overlays.default = import ./nixos/overlay.nix;
  tests.nixos = pkgs.testers.runNixOSTest ./vm-tests/nixos/nixos-test.nix;
}

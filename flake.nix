{
  description = "Admits, confines and reports the builds of a Nix or Guix host by what they need";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-unstable";

  outputs =
    { nixpkgs, ... }:
    let
      forEachSystem =
        outputsFor:
        nixpkgs.lib.genAttrs [ "aarch64-linux" "x86_64-linux" ] (
          system:
          let
            pkgs = nixpkgs.legacyPackages.${system};
          in
          outputsFor pkgs (import ./. { inherit pkgs; })
        );
    in
    {
      inherit (import ./. { }) lib nixosModules overlays;

      packages = forEachSystem (
        _: project: {
          inherit (project) buildgovernor;
          default = project.buildgovernor;
        }
      );

      checks = forEachSystem (
        _: project: {
          package = project.buildgovernor;
          inherit (project.tests) nixos;
        }
      );

      devShells = forEachSystem (
        pkgs: project: {
          default = pkgs.mkShell {
            inputsFrom = [ project.buildgovernor ];
            packages = [
              pkgs.clippy
              pkgs.dbus
              pkgs.rust-analyzer
              pkgs.rustfmt
            ];
          };
        }
      );
    };
}

# Stands in for nixpkgs' packages. Its derivations use the guest's own programs, so they are built
# without a sandbox, and the "build" of buildgovernor is a link to `program`.
{ lib, program }:

let
  inherit (lib) types;

  toToml =
    value:
    if builtins.isAttrs value then
      "{ ${lib.concatStringsSep ", " (tomlEntries value)} }"
    else if builtins.isList value then
      "[${lib.concatStringsSep ", " (map toToml value)}]"
    else
      builtins.toJSON value;
  tomlEntries = lib.mapAttrsToList (key: value: "${builtins.toJSON key} = ${toToml value}");

  tomlValue =
    types.oneOf [
      types.bool
      types.int
      types.str
      (types.listOf tomlValue)
      (types.attrsOf tomlValue)
    ]
    // {
      description = "TOML value";
    };

  pkgs = {
    inherit lib;
    buildPackages = pkgs;
    coreutils = "/usr";
    distccMasquerade = "/usr";
    gcc.cc = "/usr";
    gcc.outPath = "/wrapped";
    openssh = "/usr";
    stdenv.buildPlatform.canExecute = _: true;
    stdenv.hostPlatform.emulator = _: "env";

    callPackage =
      file: _:
      let
        function = import file;
      in
      function (builtins.intersectAttrs (builtins.functionArgs function) pkgs);

    runCommandLocal =
      name: environment: script:
      derivation (
        environment
        // {
          inherit name;
          system = builtins.currentSystem;
          builder = "/bin/sh";
          args = [
            "-ec"
            script
          ];
          PATH = "/usr/bin";
        }
      );

    writeText = name: text: pkgs.runCommandLocal name { inherit text; } ''printf %s "$text" >$out'';

    formats.toml = _: {
      type = types.attrsOf tomlValue;
      generate =
        name: table:
        pkgs.runCommandLocal name {
          text = lib.concatStringsSep "\n" (tomlEntries table);
        } ''printf '%s\n' "$text" >$out'';
    };

    rustPlatform.buildRustPackage =
      package:
      let
        # A kept guest must not reuse what an older program generated.
        programHash = builtins.hashFile "sha256" program;
      in
      pkgs.runCommandLocal "${package.pname}-${package.version}" { inherit programHash; } ''
        mkdir -p $out/bin
        ln -s ${program} $out/bin/buildgovernor
        ${package.postInstall}
      ''
      // {
        inherit (package) meta;
      };
  };
in
pkgs

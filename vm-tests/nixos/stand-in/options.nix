# The NixOS options that the module may touch, with the names and types that nixpkgs gives them.
{ lib, ... }:

let
  inherit (lib) types;
  inherit (types) attrsOf bool listOf nullOr str;

  required = type: lib.mkOption { inherit type; };
  option = type: default: lib.mkOption { inherit type default; };
  record = options: types.submodule { inherit options; };
  setOf = options: option (attrsOf (record options)) { };

  packages = option (listOf types.package) [ ];
  unitNames = option (listOf (types.strMatching "[a-z0-9@_.-]+[.](service|socket|path|target)")) [ ];
  section = option (attrsOf (types.oneOf [ bool types.int str (listOf str) ])) { };

  unit = {
    description = option str "";
    after = unitNames;
    before = unitNames;
    wants = unitNames;
    wantedBy = unitNames;
    reloadTriggers = packages;
    startLimitIntervalSec = option (nullOr types.int) null;
  };
in
{
  options = {
    assertions = option (listOf (record {
      assertion = required bool;
      message = required str;
    })) [ ];

    environment.etc = setOf { source = required types.package; };
    environment.systemPackages = packages;
    users.groups = setOf { members = option (listOf str) [ ]; };
    users.users = setOf {
      description = option str "";
      extraGroups = option (listOf str) [ ];
      group = required str;
      isSystemUser = required bool;
    };

    nix.daemonUser = option str "root";
    nix.enable = option bool true;
    nix.extraOptions = option types.lines "";
    nix.nrBuildUsers = option types.int 32;
    nix.package = option (attrsOf str) { pname = "nix"; version = "2.34"; out = "/usr"; };
    nix.settings.max-jobs = option (types.either types.int (types.enum [ "auto" ])) "auto";
    nix.settings.sandbox = option (types.either bool (types.enum [ "relaxed" ])) true;
    nix.settings.system-features = option (listOf str) [ "big-parallel" ];
    nix.sshServe.enable = option bool false;
    nix.sshServe.protocol = option (types.enum [ "ssh" "ssh-ng" ]) "ssh";
    nix.sshServe.write = option bool false;

    services.dbus.packages = packages;
    services.distccd.enable = option bool false;
    services.guix.enable = option bool false;
    services.guix.extraArgs = option (listOf str) [ ];
    services.guix.group = option str "guixbuild";
    services.guix.nrBuildUsers = option types.int 10;
    services.hydra-builder.enable = option bool false;
    services.hydra-builder.settings.maxJobs = option types.int 4;
    services.hydra-builder.settings.memPsiThreshold = option types.float 80.0;
    services.hydra-builder.settings.speedFactor = option (types.either types.int types.float) 1;
    services.openssh.extraConfig = option types.lines "";

    systemd.packages = packages;
    systemd.paths = setOf (unit // { pathConfig = section; });
    systemd.services = setOf (
      unit
      // {
        environment = option (attrsOf str) { };
        path = option (listOf str) [ ];
        script = option types.lines "";
        serviceConfig = section;
        stopIfChanged = option bool true;
      }
    );
  };
}

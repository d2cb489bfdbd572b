# Connects the guix-daemon of `services.guix`.
{ config, lib, ... }:

let
  cfg = config.services.buildgovernor;
in
{
  config = lib.mkIf (cfg.enable && cfg.governGuix) {
    # A waiting build keeps its build user, and guix-daemon fails a build when none is free.
    services.guix.nrBuildUsers = lib.mkDefault 64;
    # It keeps its job slot too, of which the daemon has one. A later --max-jobs wins.
    services.guix.extraArgs = lib.mkBefore [ "--max-jobs=16" ];

    systemd.services.guix-daemon = {
      wants = [ "buildgovernor.service" ];
      after = [ "buildgovernor.service" ];
      # Every sandbox looks at /dev/full as it is set up, which is how the agent hears of it.
      # The dash lets the daemon start, ungoverned, when the agent could not.
      serviceConfig.BindPaths = [ "-/run/buildgovernor/gate/full:/dev/full" ];
    };
  };
}

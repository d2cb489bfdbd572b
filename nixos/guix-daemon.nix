# Connects the guix-daemon of `services.guix`.
{ config, lib, ... }:

let
  cfg = config.services.buildgovernor;

  # A build keeps its job slot while it waits, so the daemon needs more than its one. It keeps its
  # build user too, and fails when none is free, so the users must grow as the slots do.
  inherit (config.services.guix) group nrBuildUsers;
  # There are only 600 ids for system users.
  mostUsers = 480;
  slots = lib.max 1 (lib.min 16 (mostUsers / lib.max 1 nrBuildUsers));
  # NixOS counts its own from 0.
  moreUsers = map (number: "guixbuilder${toString number}") (
    lib.range nrBuildUsers (nrBuildUsers * slots - 1)
  );
in
{
  config = lib.mkIf (cfg.enable && cfg.governGuix) {
    # A later --max-jobs wins.
    services.guix.extraArgs = lib.mkBefore [ "--max-jobs=${toString slots}" ];

    users.users = lib.genAttrs moreUsers (_: {
      description = "Guix build user";
      inherit group;
      extraGroups = [ group ];
      isSystemUser = true;
    });

    systemd.services.guix-daemon = {
      wants = [ "buildgovernor.service" ];
      after = [ "buildgovernor.service" ];
      # Every sandbox looks at /dev/full as it is set up, which is how the agent hears of it.
      # The dash lets the daemon start, ungoverned, when the agent could not.
      serviceConfig.BindPaths = [ "-/run/buildgovernor/gate/full:/dev/full" ];
    };
  };
}

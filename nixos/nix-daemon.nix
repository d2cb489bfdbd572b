# Connects Nix. Nothing here makes nix-daemon depend on the agent, so a broken agent cannot stop the
# rebuild that mends it.
{ config, lib, ... }:

let
  cfg = config.services.buildgovernor;

  # The agent writes this, because the amounts to advertise are known only on the running host.
  agentSettings = "/run/buildgovernor/nix.conf";
  jobs = config.nix.settings.max-jobs;
  buildUsers = if jobs == "auto" then 128 else 32 + jobs;
  # Older NixOS has no such option.
  daemonUser = config.nix.daemonUser or "root";
  lastSeen = "/run/buildgovernor-nix-settings.seen";
in
{
  config = lib.mkIf (cfg.enable && cfg.governNix) {
    services.buildgovernor.settings = lib.mkIf (daemonUser != "root") { daemon_users = [ daemonUser ]; };

    # `!include` passes over a missing file.
    nix.extraOptions = lib.mkMerge [
      # A build keeps its job slot while it waits, so "auto" becomes more slots than there are cores.
      # First, so that a `max-jobs` among the user's own options stands.
      (lib.mkIf (jobs == "auto") (lib.mkBefore "!include /run/buildgovernor/nix-jobs.conf"))
      # Last, since a later `system-features =` would discard the `extra-` lines of the file.
      (lib.mkAfter "!include ${agentSettings}")
    ];

    # A waiting build keeps its build user too. NixOS sets this with `mkDefault`.
    nix.nrBuildUsers = lib.mkIf (!(config.nix.settings.auto-allocate-uids or false)) (
      lib.mkOverride 900 buildUsers
    );

    # nix-daemon reads its settings once. A restart trigger would race with the agent's reload, and
    # would miss an agent that starts late, so follow the file itself.
    systemd.paths.buildgovernor-nix-settings = {
      description = "Changes to the Nix settings of buildgovernor";
      wantedBy = [ "buildgovernor.service" ];
      before = [ "buildgovernor.service" ];
      pathConfig.PathChanged = agentSettings;
    };

    systemd.services.buildgovernor-nix-settings = {
      description = "Make nix-daemon read the Nix settings of buildgovernor";
      startLimitIntervalSec = 0;
      serviceConfig.Type = "oneshot";
      # The restart spares running builds (KillMode=process). Comparing first keeps an agent in a
      # crash loop from driving nix-daemon into its start limit.
      script = ''
        while settings=$(cat ${agentSettings} 2>/dev/null || echo "# absent")
          [ "$settings" != "$(cat ${lastSeen} 2>/dev/null)" ]
        do
          systemctl try-restart nix-daemon.service
          printf '%s\n' "$settings" >${lastSeen}
        done
      '';
    };
  };
}

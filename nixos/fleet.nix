# A dispatcher: `fleet serve`, and Nix's build hook. Neither needs an agent on this host.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  inherit (lib) literalExpression mkOption types;

  cfg = config.services.buildgovernor;

  machinesFile = pkgs.writeText "buildgovernor-machines" cfg.fleet.machines;
  hookSetting = "build-hook = ${lib.getExe cfg.package} build-hook";
  # It speaks another protocol to its hook.
  isRecentLix =
    config.nix.package.pname or "" == "lix" && builtins.compareVersions config.nix.package.version "2.94" >= 0;
in
{
  options.services.buildgovernor = {
    fleet.enable = lib.mkEnableOption "following the agents of remote builders, for Nix, Hydra, Guix and distcc";

    fleet.machines = mkOption {
      type = types.lines;
      default = "@/etc/nix/machines";
      example = "ssh-ng://nix@big x86_64-linux /etc/nix/builder-key - - big-parallel";
      description = ''
        The builders, in the grammar of Nix's machines file. Their counted features come from their
        agents. The default includes those of {option}`nix.buildMachines`.
      '';
    };

    fleet.feedNix = mkOption {
      type = types.bool;
      default = config.nix.enable;
      defaultText = literalExpression "config.nix.enable";
      description = "Whether these become Nix's `builders`.";
    };

    buildHook = mkOption {
      type = types.bool;
      default = cfg.fleet.enable && cfg.fleet.feedNix && !isRecentLix;
      defaultText = lib.literalMD "`fleet.enable && fleet.feedNix`, except with Lix 2.94 or later";
      description = ''
        Whether buildgovernor is Nix's `build-hook`. It sends each build to a builder where it fits
        now, and keeps local builds that must wait from filling Nix's job slots.
      '';
    };
  };

  config = {
    assertions = [
      {
        assertion = !(cfg.buildHook && isRecentLix);
        message = "Lix cannot speak to the hook of services.buildgovernor.buildHook, and would build nothing. Remove that option.";
      }
    ];

    environment.etc = lib.mkIf cfg.fleet.enable { "buildgovernor/machines".source = machinesFile; };
    environment.systemPackages = lib.mkIf (cfg.fleet.enable && !cfg.enable) [ cfg.package ];
    systemd.packages = lib.mkIf (cfg.fleet.enable && !cfg.enable) [ cfg.package ];

    nix.extraOptions = lib.mkMerge [
      (lib.mkIf (cfg.fleet.enable && cfg.fleet.feedNix) "builders = @/var/lib/buildgovernor-fleet/nix-machines")
      (lib.mkIf cfg.buildHook hookSetting)
    ];

    systemd.services = lib.mkMerge [
      (lib.mkIf cfg.fleet.enable {
        buildgovernor-fleet = {
          wantedBy = [ "multi-user.target" ];
          path = [ pkgs.openssh ];
          reloadTriggers = [
            machinesFile
            (config.environment.etc."nix/machines".source or machinesFile)
          ];
          serviceConfig.ExecReload = [
            ""
            "${pkgs.coreutils}/bin/kill -HUP $MAINPID"
          ];
        };
      })
      # Nix 2.25 to 2.33 take this one setting only from the environment.
      (lib.mkIf cfg.buildHook { nix-daemon.environment.NIX_CONFIG = hookSetting; })
    ];
  };
}

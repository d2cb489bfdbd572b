# The agent: its configuration file, its unit and who may use it.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  cfg = config.services.buildgovernor;

  # TOML has no null, and the agent has defaults of its own.
  dropUnset = lib.filterAttrs (_: value: value != null && value != false && value != [ ] && value != { });

  uncheckedFile = (pkgs.formats.toml { }).generate "buildgovernor-unchecked.toml" (
    cfg.settings
    // dropUnset {
      acquire_group = cfg.group;
      devices = lib.mapAttrs (_: dropUnset) cfg.devices;
      features = lib.unique cfg.features;
      rule = map (lib.filterAttrs (_: value: value != null && value != [ ])) cfg.rules;
    }
  );

  checkedFile = pkgs.runCommandLocal "buildgovernor.toml" { } ''
    ${lib.getExe cfg.package} check-config ${uncheckedFile}
    cp ${uncheckedFile} $out
  '';

  configFile =
    if pkgs.stdenv.buildPlatform.canExecute pkgs.stdenv.hostPlatform then checkedFile else uncheckedFile;
in
{
  config = lib.mkIf cfg.enable {
    environment.etc."buildgovernor/config.toml".source = configFile;
    environment.systemPackages = [ cfg.package ];
    services.dbus.packages = [ cfg.package ];
    users.groups.${cfg.group}.members = cfg.allowedUsers;

    systemd.packages = [ cfg.package ];
    systemd.services.buildgovernor = {
      wantedBy = [ "multi-user.target" ];
      reloadTriggers = [ configFile ];
      # Builds outlive the agent, but none is admitted while it is away: keep the gap short.
      stopIfChanged = false;
      # On NixOS, systemd finds only its own programs by a bare name.
      serviceConfig.ExecReload = [
        ""
        "${pkgs.coreutils}/bin/kill -HUP $MAINPID"
      ]
      # A path unit misses a change that comes while systemd reloads, as it does during a switch.
      ++ lib.optional cfg.governNix "systemctl start --no-block buildgovernor-nix-settings.service";
    };
  };
}

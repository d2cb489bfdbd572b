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

  toml = pkgs.formats.toml { };

  # An empty `limit` lifts that of "*", so it stays.
  allowanceTable =
    allowance:
    lib.filterAttrs (_: value: value != null) {
      inherit (allowance) limit weight;
      max_builds = allowance.maxBuilds;
    };

  fragments = lib.mapAttrsToList (name: table: {
    path = "config.d/${name}.toml";
    source = toml.generate "buildgovernor-fragment.toml" table;
  }) cfg.fragments;

  uncheckedFile = toml.generate "buildgovernor-unchecked.toml" (
    cfg.settings
    // dropUnset {
      acquire_group = cfg.group;
      devices = lib.mapAttrs (_: dropUnset) cfg.devices;
      features = lib.unique cfg.features;
      rule = map (lib.filterAttrs (_: value: value != null && value != [ ])) cfg.rules;
      unix_groups = lib.mapAttrs (_: allowanceTable) cfg.unixGroups;
      users = lib.mapAttrs (_: allowanceTable) cfg.users;
    }
  );

  checkedFile = pkgs.runCommandLocal "buildgovernor.toml" { } ''
    mkdir config.d
    ln -s ${uncheckedFile} config.toml
    ${lib.concatStringsSep "\n" (map (it: "ln -s ${it.source} ${lib.escapeShellArgs [ it.path ]}") fragments)}
    ${lib.getExe cfg.package} check-config config.toml
    cp ${uncheckedFile} $out
  '';

  configFile =
    if pkgs.stdenv.buildPlatform.canExecute pkgs.stdenv.hostPlatform then checkedFile else uncheckedFile;
in
{
  config = lib.mkIf cfg.enable {
    environment.etc = lib.mkMerge (
      [ { "buildgovernor/config.toml".source = configFile; } ]
      ++ map (it: { "buildgovernor/${it.path}".source = it.source; }) fragments
    );
    environment.systemPackages = [ cfg.package ];
    services.dbus.packages = [ cfg.package ];
    users.groups.${cfg.group}.members = cfg.allowedUsers;

    systemd.packages = [ cfg.package ];
    systemd.services.buildgovernor = {
      wantedBy = [ "multi-user.target" ];
      reloadTriggers = [ configFile ] ++ map (it: it.source) fragments;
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

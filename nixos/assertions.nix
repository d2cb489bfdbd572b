{ config, lib, ... }:

let
  cfg = config.services.buildgovernor;
  option = name: "services.buildgovernor.${name}";
  list = lib.concatStringsSep ", ";

  offered = map (feature: lib.head (builtins.match "([^:=]+).*" feature)) (lib.unique cfg.features);
  offeredTwice = lib.unique (lib.filter (name: lib.count (n: n == name) offered > 1) offered);

  optionForKey = {
    acquire_group = "group";
    devices = "devices";
    features = "features";
    rule = "rules";
    unix_groups = "unixGroups";
    users = "users";
  };

  # Each gives the unit a mount namespace. Hardening profiles tend to set them on every service.
  hidingMounts =
    lib.filter
      (
        name:
        !lib.elem (config.systemd.services.buildgovernor.serviceConfig.${name} or false) [
          false
          "false"
          "no"
          ""
          [ ]
        ]
      )
      [
        "BindPaths"
        "BindReadOnlyPaths"
        "InaccessiblePaths"
        "PrivateDevices"
        "PrivateMounts"
        "PrivateTmp"
        "ProtectControlGroups"
        "ProtectHome"
        "ProtectKernelLogs"
        "ProtectKernelModules"
        "ProtectKernelTunables"
        "ProtectSystem"
        "ReadOnlyPaths"
        "ReadWritePaths"
        "TemporaryFileSystem"
      ];
in
{
  config.assertions = lib.mkIf cfg.enable (
    [
      {
        assertion = cfg.governNix -> config.nix.settings.sandbox != false;
        message = ''
          buildgovernor catches a Nix build as its sandbox is set up, but nix.settings.sandbox is false.
          Turn the sandbox on, or set ${option "governNix"} = false.
        '';
      }
      {
        assertion = cfg.governGuix -> config.services.guix.enable;
        message = "${option "governGuix"} needs services.guix.enable.";
      }
      {
        assertion = cfg.governGuix -> !lib.elem "--disable-chroot" config.services.guix.extraArgs;
        message = ''
          buildgovernor catches a Guix build as its sandbox is set up, but services.guix.extraArgs has
          --disable-chroot. Remove that, or set ${option "governGuix"} = false.
        '';
      }
      {
        assertion = offeredTwice == [ ];
        message = "${option "features"} gives more than one amount for: ${list offeredTwice}.";
      }
      {
        assertion = hidingMounts == [ ];
        message = ''
          systemd.services.buildgovernor.serviceConfig sets ${list hidingMounts}, which would hide
          buildgovernor's FUSE mount from the builds. The unit is hardened in other ways.
        '';
      }
    ]
    ++ lib.mapAttrsToList (key: name: {
      assertion = !(cfg.settings ? ${key});
      message = "Set ${option name} instead of ${option "settings.${key}"}.";
    }) optionForKey
    ++ map (name: {
      assertion = builtins.match "[[:alnum:]][[:alnum:]_.+-]*" name != null;
      message = "${option "fragments"} has `${name}`; use letters, digits and - _ . +, and start with a letter or digit.";
    }) (builtins.attrNames cfg.fragments)
    ++ map (rule: {
      assertion = rule.name != null || rule.feature != null;
      message = "The entry of ${option "rules"} that needs ${list rule.needs} has no `name` or `feature` to match.";
    }) cfg.rules
    ++ lib.mapAttrsToList (name: device: {
      assertion =
        device.units != [ ] || device.shared != [ ] || device.proxy != null || device.discover != false;
      message = "${option "devices.${name}"} has no node: set `units`, `shared`, `proxy` or `discover`.";
    }) cfg.devices
  );
}

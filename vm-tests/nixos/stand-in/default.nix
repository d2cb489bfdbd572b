# Stands in for NixOS: evaluates the module with a configuration, and renders what it defines.
{ configuration }:
let
  lib = import ./lib.nix;
  pkgs = import ./pkgs.nix {
    inherit lib;
    program = "/opt/vm-tests/product/buildgovernor";
  };

  inherit
    (lib.evalModules {
      modules = [
        ./options.nix
        (import ../../.. { }).nixosModules.default
        configuration
      ];
      specialArgs = { inherit pkgs; };
    })
    config
    ;

  lines = lib.concatStringsSep "\n";
  forEach = set: render: lines (lib.mapAttrsToList render set);
  show = value: if builtins.isBool value then builtins.toJSON value else toString value;

  section =
    name: entries:
    lines (
      [ "[${name}]" ]
      ++ builtins.concatLists (
        lib.mapAttrsToList (
          key: value: map (item: "${key}=${show item}") (if builtins.isList value then value else [ value ])
        ) (lib.filterAttrs (_: value: value != null && value != "") entries)
      )
    );

  unitSection =
    unit:
    section "Unit" {
      Description = unit.description;
      After = unit.after;
      Before = unit.before;
      Wants = unit.wants;
      StartLimitIntervalSec = unit.startLimitIntervalSec;
      X-Reload-Triggers = unit.reloadTriggers;
    };

  write = file: text: ''
    mkdir -p "$(dirname ${file})"
    cat >${file} <<'END'
    ${text}
    END
  '';

  # As on NixOS, a unit that a package supplies gets a drop-in.
  writeUnit = name: unit: body: ''
    file=$units/${name}
    if [ -e $file ] || [ -e /usr/lib/systemd/system/${name} ]; then file=$file.d/overrides.conf; fi
    ${write "$file" "${unitSection unit}\n${body}"}
    for wanting in ${toString unit.wantedBy}; do
      mkdir -p $units/$wanting.wants
      ln -s ../${name} $units/$wanting.wants/
    done
  '';

  writeService =
    name: service:
    writeUnit "${name}.service" service (
      section "Service" (
        {
          ExecStart = if service.script == "" then null else "/bin/sh -e ${builtins.toFile name service.script}";
          Environment =
            lib.mapAttrsToList (name: value: builtins.toJSON "${name}=${value}") service.environment
            ++ lib.optional (service.path != [ ]) "PATH=${lib.concatStringsSep ":" (map (it: "${it}/bin") service.path)}";
        }
        // service.serviceConfig
      )
    );

  # A tree to copy over /.
  root = pkgs.runCommandLocal "system" { } ''
    units=$out/etc/systemd/system
    mkdir -p $units $out/etc/dbus-1/system.d
    for package in ${toString config.systemd.packages}; do
      ln -s $package/lib/systemd/system/* $units/
    done
    for package in ${toString config.services.dbus.packages}; do
      ln -s $package/share/dbus-1/system.d/* $out/etc/dbus-1/system.d/
    done
    ${forEach config.environment.etc (name: entry: ''
      mkdir -p $out/etc/${dirOf name}
      ln -s ${entry.source} $out/etc/${name}
    '')}
    ${forEach config.systemd.services writeService}
    ${forEach config.systemd.paths (name: path: writeUnit "${name}.path" path (section "Path" path.pathConfig))}
    ${write "$out/etc/nix/nix.conf" (lines [
      "sandbox = ${show config.nix.settings.sandbox}"
      "system-features = ${toString config.nix.settings.system-features}"
      config.nix.extraOptions
    ])}
  '';

  failed = lib.filter (entry: !entry.assertion) config.assertions;
in
if failed != [ ] then
  throw "Failed assertions:\n${lines (map (entry: entry.message) failed)}"
else
  # Serialising visits every option, so that none escapes its check by being unused.
  builtins.seq (builtins.toJSON config) { inherit config root; }

{
  config,
  lib,
  pkgs,
  ...
}:

let
  inherit (lib) literalExpression mkOption types;

  # Only the shape. `buildgovernor check-config` has the last word when the system is built.
  feature = types.strMatching "[[:alnum:]_.+-]+([:=]0*[1-9][0-9]*[[:alpha:]]*)?" // {
    description = ''feature, such as "kvm", "cpu:4" or "mem:512M" (one to a string, and never zero)'';
  };

  absolutePath = types.strMatching "/.+" // {
    description = "absolute path, written as a string";
  };

  device.options = {
    units = mkOption {
      type = types.listOf (types.nonEmptyListOf absolutePath);
      default = [ ];
      example = [
        [ "/dev/dri/renderD128" ]
        [ "/dev/dri/renderD129" ]
      ];
      description = "The nodes of each unit. A build that holds a unit has it to itself.";
    };

    shared = mkOption {
      type = types.listOf absolutePath;
      default = [ ];
      example = [ "/dev/kfd" ];
      description = "Nodes that every holder gets.";
    };

    proxy = mkOption {
      type = types.nullOr absolutePath;
      default = null;
      example = "/dev/ttyUSB0";
      description = ''
        A node whose open handles are counted. Give their number in
        {option}`services.buildgovernor.features`.
      '';
    };

    paths = mkOption {
      type = types.listOf absolutePath;
      default = [ ];
      example = [ "/run/opengl-driver" ];
      description = "Further paths that holders may read, such as a driver's libraries.";
    };

    discover = mkOption {
      type = types.either types.bool (
        types.listOf (
          types.enum [
            "amd"
            "intel"
            "nvidia"
          ]
        )
      );
      default = false;
      example = [ "amd" ];
      description = "Whether to make a unit of each GPU in the host, or of those of some vendors.";
    };
  };

  allowance.options = {
    limit = mkOption {
      type = types.nullOr (types.listOf feature);
      default = null;
      example = [
        "mem:16"
        "cpu:8"
      ];
      description = "The most that their builds may hold together, estimates included.";
    };

    maxBuilds = mkOption {
      type = types.nullOr types.int;
      default = null;
      example = 4;
      description = "The most builds that they may run at once.";
    };

    weight = mkOption {
      type = types.nullOr types.int;
      default = null;
      example = 2;
      description = "From 1 to 10. It multiplies their turns in line, and their share of busy cores.";
    };
  };

  rule.options = {
    name = mkOption {
      type = types.nullOr types.nonEmptyStr;
      default = null;
      example = "chromium-*";
      description = "Matches the derivation's name, version included. `*` and `?` are wildcards.";
    };

    feature = mkOption {
      type = types.nullOr feature;
      default = null;
      example = "kvm";
      description = "Matches the builds that require this feature.";
    };

    needs = mkOption {
      type = types.listOf feature;
      default = [ ];
      example = [ "mem:24" ];
      description = "What a matching build is guaranteed, and capped at.";
    };

    priority = mkOption {
      type = types.nullOr types.int;
      default = null;
      example = 5;
      description = "From -100 to 100. Each point counts as ten minutes in line.";
    };

    restart = mkOption {
      type = types.nullOr types.bool;
      default = null;
      example = false;
      description = "Whether a matching build may be restarted when memory runs out.";
    };
  };
in
{
  options.services.buildgovernor = {
    enable = lib.mkEnableOption "buildgovernor, which admits and confines builds by what they need";

    package = mkOption {
      type = types.package;
      default = pkgs.buildgovernor or (pkgs.callPackage ./package.nix { });
      defaultText = literalExpression "pkgs.buildgovernor";
      description = "The buildgovernor package to use.";
    };

    features = mkOption {
      type = types.listOf feature;
      default = [ ];
      example = [
        "mem:32"
        "kvm:4"
        "matlab:2"
      ];
      description = ''
        What this host offers to builds. `cpu` and `mem` default to what it has, less a reserve of
        memory. Nix is told of them in addition to {option}`nix.settings.system-features`.
      '';
    };

    devices = mkOption {
      type = types.attrsOf (types.submodule device);
      default = { };
      example = {
        gpu.discover = true;
      };
      description = "Devices that a build must ask for, by the name of their feature.";
    };

    rules = mkOption {
      type = types.listOf (types.submodule rule);
      default = [ ];
      example = [
        {
          name = "chromium-*";
          needs = [ "mem:24" ];
        }
      ];
      description = "Needs that this host assigns to builds, which leaves their store paths alone.";
    };

    users = mkOption {
      type = types.attrsOf (types.submodule allowance);
      default = { };
      example = {
        "*".limit = [ "mem:16" ];
        ci.weight = 2;
      };
      description = ''
        Limits and weights, by the name of the user who asks for a build. `"*"` fills in what a
        user's own entry leaves out, and does not limit root.
      '';
    };

    unixGroups = mkOption {
      type = types.attrsOf (types.submodule allowance);
      default = { };
      example = {
        students.maxBuilds = 8;
      };
      description = "Limits for all members of a group together, and a weight for each of them.";
    };

    fragments = mkOption {
      type = types.attrsOf (pkgs.formats.toml { }).type;
      default = { };
      example = {
        "50-matlab".features = [ "matlab:2" ];
      };
      description = ''
        Files for {file}`/etc/buildgovernor/config.d`, by name without `.toml`. They are laid over
        the other options in the order of their names. Files that you put there yourself count too.
      '';
    };

    settings = mkOption {
      inherit (pkgs.formats.toml { }) type;
      default = { };
      example = {
        memory_reserve = "4G";
      };
      description = "Further keys of {file}`/etc/buildgovernor/config.toml`.";
    };

    group = mkOption {
      type = types.nonEmptyStr;
      default = "buildgovernor";
      example = "wheel";
      description = ''
        The group whose members may acquire resources, with {command}`buildgovernor run` or over
        D-Bus. They are trusted with the whole offer, in place of their own limits. Building through
        Nix or Guix needs no membership.
      '';
    };

    allowedUsers = mkOption {
      type = types.listOf types.nonEmptyStr;
      default = [ ];
      example = [ "ci" ];
      description = "Users to add to {option}`services.buildgovernor.group`.";
    };

    governNix = mkOption {
      type = types.bool;
      default = config.nix.enable;
      defaultText = literalExpression "config.nix.enable";
      description = "Whether to govern Nix builds.";
    };

    governDistcc = mkOption {
      type = types.bool;
      default = false;
      description = "Whether each compile of {option}`services.distccd` takes a grant.";
    };

    distccCompilers = mkOption {
      type = types.nonEmptyListOf absolutePath;
      # To a stock distccd, `gcc` is the compiler without the wrapper, which would add flags.
      default = [
        "${pkgs.gcc.cc}/bin/g++"
        "${pkgs.gcc.cc}/bin/gcc"
        "${pkgs.gcc}/bin/c++"
        "${pkgs.gcc}/bin/cc"
        "${pkgs.gcc}/bin/g++"
        "${pkgs.gcc}/bin/gcc"
      ];
      defaultText = lib.literalMD "`g++` and `gcc` of `pkgs.gcc.cc`, then the compilers of `pkgs.gcc`";
      description = ''
        The compilers that distcc clients may use. A client asks for one by its full path, or for the
        first of a name by that name.
      '';
    };

    governGuix = mkOption {
      type = types.bool;
      default = config.services.guix.enable;
      defaultText = literalExpression "config.services.guix.enable";
      description = "Whether to govern the builds of {option}`services.guix`.";
    };
  };
}

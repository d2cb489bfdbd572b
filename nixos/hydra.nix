# Hydra's builder tells its runner once what it has, and cannot refuse a step.
{
  config,
  lib,
  options,
  ...
}:

let
  cfg = config.services.buildgovernor;

  # As `export hydra-builder` has it.
  mibPerStep = 2048;

  # Only the running host knows an amount that `features` leaves out.
  stated =
    pattern:
    map (parts: builtins.fromJSON (lib.head parts)) (
      lib.filter (parts: parts != null) (map (builtins.match pattern) cfg.features)
    );
  steps = suffix: mib: map (count: count * mib / mibPerStep) (stated "mem[:=]0*([0-9]+)${suffix}");
  bounds =
    stated "cpu[:=]0*([0-9]+)"
    ++ steps "[Mm][[:alpha:]]*" 1
    ++ steps "([Gg][[:alpha:]]*)?" 1024
    ++ steps "[Tt][[:alpha:]]*" 1048576;
  health = cfg.settings.health or { };
  pressure = health.max_memory_pressure or 0.5;

  # The first is the name in nixpkgs, and the second that in Hydra's own flake.
  present = lib.filter (name: options.services ? ${name}) [
    "hydra-builder"
    "hydra-queue-builder-dev"
  ];

  connect =
    name:
    lib.mkIf (cfg.enable && cfg.governNix && config.services.${name}.enable) {
      services.${name}.settings = {
        maxJobs = lib.mkIf (bounds != [ ]) (lib.mkDefault (lib.max 1 (builtins.foldl' lib.min (lib.head bounds) bounds)));
        speedFactor = lib.mkDefault (health.speed or 1);
        memPsiThreshold = lib.mkDefault (if pressure == false then 100.0 else 100.0 * pressure);
      };
      # It reads its features from Nix as it starts, and the agent must have written them by then.
      systemd.services.${name} = {
        wants = [ "buildgovernor.service" ];
        after = [ "buildgovernor.service" ];
      };
    };
in
{
  config = lib.mkMerge (map connect present);
}

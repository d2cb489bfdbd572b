# distccd: each remote compile goes through a wrapper that takes a grant.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  cfg = config.services.buildgovernor;

  # The compilers get the PATH that `services.distccd` gives them.
  wrappers = pkgs.runCommandLocal "buildgovernor-distcc" { } ''
    mkdir $out
    PATH=${pkgs.distccMasquerade}/bin \
      ${pkgs.stdenv.hostPlatform.emulator pkgs.buildPackages} ${lib.getExe cfg.package} \
      distcc-wrappers $out ${lib.escapeShellArgs cfg.distccCompilers} >$out/environment
  '';
in
{
  config = lib.mkIf (cfg.enable && cfg.governDistcc) {
    assertions = [
      {
        assertion = config.services.distccd.enable;
        message = "services.buildgovernor.governDistcc needs services.distccd.enable.";
      }
    ];

    # distccd drops its supplementary groups, so membership would not reach the wrappers.
    services.buildgovernor.settings.acquire_users = [ "distcc" ];

    systemd.services.distccd = {
      wants = [ "buildgovernor.service" ];
      after = [ "buildgovernor.service" ];
      serviceConfig.EnvironmentFile = [ "${wrappers}/environment" ];
    };
  };
}

# `nix.sshServe` forces one command on its user, so a dispatcher could not follow this host.
{ config, lib, ... }:

let
  cfg = config.services.buildgovernor;
  serve = config.nix.sshServe;

  ownCommand = if serve.protocol == "ssh" then "nix-store --serve${if serve.write then " --write" else ""}" else "nix-daemon --stdio";
in
{
  options.services.buildgovernor.relayOverSshServe = lib.mkOption {
    type = lib.types.bool;
    default = serve.enable && (serve.write || serve.protocol == "ssh-ng");
    defaultText = lib.literalMD "whether `nix.sshServe` lets its clients build";
    description = ''
      Whether the clients of {option}`nix.sshServe` may also follow this host's agent, and reserve
      room for their builds.
    '';
  };

  config = lib.mkIf (cfg.enable && serve.enable && cfg.relayOverSshServe) {
    users.groups.${cfg.group}.members = [ "nix-ssh" ];

    # sshd takes the first command that it finds, and the other restrictions still apply.
    services.openssh.extraConfig = lib.mkBefore ''
      Match User nix-ssh
        ForceCommand ${lib.getExe cfg.package} relay -- ${config.nix.package.out}/bin/${ownCommand}
      Match All
    '';
  };
}

# The module on a real NixOS. Needs nixpkgs and KVM: `nix flake check`, or `nix-build -A tests.nixos`.
{ lib, ... }:

{
  name = "buildgovernor";

  nodes.machine =
    { pkgs, ... }:
    {
      imports = [ ../../nixos/module.nix ];

      # Test guests are set to panic at any out-of-memory kill, even one inside a cgroup.
      boot.kernel.sysctl."vm.panic_on_oom" = lib.mkForce 0;
      nix.enable = true;

      virtualisation.memorySize = 2048;
      virtualisation.additionalPaths = [ pkgs.pkgsStatic.busybox ];
      nix.settings.substituters = lib.mkForce [ ];

      environment.etc."build.nix".text = ''
        { name, needs, script ? "true" }:
        let busybox = builtins.storePath ${pkgs.pkgsStatic.busybox}; in
        derivation {
          inherit name;
          system = builtins.currentSystem;
          builder = "''${busybox}/bin/sh";
          args = [ "-ec" "''${script}; touch $out" ];
          PATH = "''${busybox}/bin";
          requiredSystemFeatures = [ needs ];
        }
      '';

      services.buildgovernor.enable = true;
      specialisation.licensed.configuration.services.buildgovernor.features = [ "licence:1" ];
    };

  testScript = ''
    def build(name, needs, script="true"):
        return (
            "NIX_REMOTE=daemon nix-build --no-out-link /etc/build.nix"
            f" --argstr name {name} --argstr needs {needs} --argstr script '{script}' 2>&1"
        )

    machine.wait_for_unit("buildgovernor.service")
    machine.wait_for_unit("multi-user.target")

    with subtest("the bare switch accepts an amount, and holds a build to it"):
        machine.succeed(build("small", "mem:256M", "grep mem /dev/buildgovernor/grant"))
        log = machine.fail(build("greedy", "mem:64M", "dd if=/dev/zero of=/dev/null bs=200M count=1"))
        assert "buildgovernor: out of memory" in log, log

    with subtest("the agent is on the system bus"):
        machine.succeed(
            "busctl get-property org.buildgovernor.Governor1 /org/buildgovernor/Governor1"
            " org.buildgovernor.Governor1 Capacity | grep mem"
        )

    with subtest("a switch changes the offer and spares a running build"):
        machine.fail(build("licensed", "licence:1"))
        machine.succeed(
            "(" + build("survivor", "mem:64M", "until [ -e go ]; do sleep 1; done")
            + " && touch /tmp/survived) >/tmp/survivor.log 2>&1 &"
        )
        builder = machine.wait_until_succeeds("pgrep -o -G nixbld -x sh").strip()
        machine.succeed("/run/current-system/specialisation/licensed/bin/switch-to-configuration test")
        machine.wait_until_succeeds(build("licensed", "licence:1"))
        machine.succeed(f"touch /proc/{builder}/cwd/go")
        machine.wait_for_file("/tmp/survived")
  '';
}

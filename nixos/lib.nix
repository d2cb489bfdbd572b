# Helpers for derivations and for `nix.buildMachines`. They use builtins alone, so they need no nixpkgs.
let
  inherit (builtins)
    concatMap
    elemAt
    filter
    genList
    match
    ;

  # These bound the list as the agent does on the host itself.
  mostAdvertised = 4096;
  advertisedWhenUnlimited = 16;

  upTo = count: genList (index: index + 1) (if count < mostAdvertised then count else mostAdvertised);

  mibPerUnit = {
    "" = 1024;
    M = 1;
    m = 1;
    G = 1024;
    g = 1024;
    T = 1024 * 1024;
    t = 1024 * 1024;
  };

  # Whole GiB, and multiples of 64M below the first.
  sizesUpTo =
    mib:
    map (n: "${toString (n * 64)}M") (filter (n: n * 64 <= mib) (upTo 15))
    ++ map toString (upTo (mib / 1024));

  spellings =
    feature:
    let
      parts = match "([[:alnum:]_.+-]+)([:=]0*([1-9][0-9]*)(([MGTmgt])([iI]?[bB])?)?)?" feature;
      name = elemAt parts 0;
      digits = elemAt parts 2;
      unit = elemAt parts 4;
      count = if digits == null then advertisedWhenUnlimited else builtins.fromJSON digits;
      isSize = name == "mem" || name == "disk";
      amounts =
        if isSize then sizesUpTo (count * mibPerUnit.${toString unit}) else map toString (upTo count);
    in
    if parts == null || (unit != null && !isSize) then
      throw ''buildgovernor: "${feature}" is not a feature such as "kvm", "cpu:4" or "mem:512M"''
    else
      [ name ]
      ++ concatMap (amount: [
        "${name}:${amount}"
        "${name}=${amount}"
      ]) amounts;

  # On a host without the agent there is no such file, and the tests just run.
  enterTestGroup = ''
    if [ -z "''${buildgovernorTestGroup-}" ] && [ -e /dev/buildgovernor/groups/test ]; then
      exec {buildgovernorTestGroup}</dev/buildgovernor/groups/test
    fi
  '';

  leaveTestGroup = ''

    if [ -n "''${buildgovernorTestGroup-}" ]; then
      exec {buildgovernorTestGroup}<&-
      unset buildgovernorTestGroup
    fi
  '';

  # stdenv passes -j, which turns a jobserver's client off. A call with no count, or with 1, is
  # meant to be serial and stays so. On a host without the agent nothing changes.
  useJobserver = ''
    if [ -p /dev/buildgovernor/jobserver ]; then
      export CARGO_MAKEFLAGS=--jobserver-auth=fifo:/dev/buildgovernor/jobserver
      # On one core, a parallel build would pass the -j1 of a serial one, and could never grow.
      [ "''${NIX_BUILD_CORES-}" != 1 ] || NIX_BUILD_CORES=2
      withBuildgovernorJobs() {
        local word words=() flags=''${MAKEFLAGS-}
        for word in "$@"; do
          case $word in
            -j[2-9] | -j[1-9][0-9]*) flags+=" -j $CARGO_MAKEFLAGS" ;;
            *) words+=("$word") ;;
          esac
        done
        MAKEFLAGS=$flags command "''${words[@]}"
      }
      make() { withBuildgovernorJobs make "$@"; }
      ninja() { withBuildgovernorJobs ninja "$@"; }
    fi
  '';

  # A hook may be absent, null, a string or a list of them.
  hookText = hook: if builtins.isList hook then builtins.concatStringsSep "\n" hook else toString hook;
in
rec {
  /**
    Declare what a package needs for its whole build. This changes its store path.

    ```nix
    withNeeds [ "mem:8" "cpu:4" ] pkgs.hello
    ```
  */
  withNeeds =
    needs: package:
    package.overrideAttrs (old: {
      requiredSystemFeatures = old.requiredSystemFeatures or [ ] ++ needs;
    });

  /**
    Declare what a package needs only from `preCheck` to `postCheck`, and enter the `test` group there.

    ```nix
    withTestNeeds [ "gpu:1" ] pkgs.hello
    ```
  */
  withTestNeeds =
    needs: package:
    (withNeeds (map (need: "test.${need}") needs) package).overrideAttrs (old: {
      preCheck = enterTestGroup + hookText (old.preCheck or "");
      postCheck = hookText (old.postCheck or "") + leaveTestGroup;
    });

  /**
    Make a package's make, ninja and cargo follow the agent's jobserver in place of `-j`. It needs
    make 4.4 or ninja 1.13, and changes the store path.

    ```nix
    withJobserver pkgs.llvm
    ```
  */
  withJobserver =
    package:
    package.overrideAttrs (old: {
      postHook = useJobserver + hookText (old.postHook or "");
    });

  /**
    Every spelling of a request that fits an offer, since Nix matches features as literal strings.

    ```nix
    expandFeatures { features = [ "cpu:2" ]; groups = [ ]; }
    => [ "cpu" "cpu:1" "cpu=1" "cpu:2" "cpu=2" ]
    ```
  */
  expandFeatures =
    {
      features,
      groups ? [ "test" ],
    }:
    let
      plain = concatMap spellings features;
    in
    plain ++ concatMap (group: map (spelling: "${group}.${spelling}") plain) groups;
}

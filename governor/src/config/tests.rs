use std::path::Path;

use super::*;

const EXAMPLE: &str = include_str!("../../../examples/config.toml");

fn parse(text: impl AsRef<[u8]>) -> Result<Config, String> {
    Config::parse(Path::new("c.toml"), text.as_ref()).map_err(|error| error.to_string())
}

#[test]
fn the_example_offers_its_features_and_devices() {
    let config = parse(EXAMPLE).unwrap();
    assert_eq!(
        config.features.to_string(),
        "big-parallel,cpu:16,dongle:2,gpu:2,kvm:4,matlab:2,mem:32"
    );
    assert_eq!(config.devices["kvm"].shared, [Path::new("/dev/kvm")]);
    assert_eq!(config.hopeless_rules(&config.features), [""; 0]);
}

#[test]
fn a_bare_kvm_is_left_alone() {
    assert!(parse("features = 'kvm'").unwrap().devices.is_empty());
}

#[test]
fn files_as_people_save_them_mean_the_same() {
    let expected = parse(EXAMPLE);
    assert_eq!(parse(EXAMPLE.replace('\n', "\r\n")), expected);
    assert_eq!(parse(format!("\u{feff}{EXAMPLE}")), expected);
    assert_eq!(parse(EXAMPLE.replace("mem:32", " MEM=32GiB ")), expected);
    assert_eq!(parse("features = 'cpu:2, mem:4'"), parse("features = ['mem:4', 'cpu:2']"));
}

#[test]
fn a_mistake_gets_its_line_and_its_fix() {
    for (text, line, fix) in [
        ("features = [\n'cpu:1',\n'mem:lots']", 3, "`mem:lots` is not a size; write whole GiB"),
        ("\nfeatures = 'mem:0'", 2, "write at least 1"),
        ("features = 'mem:99999999999999999999'", 1, "the most is"),
        ("features = 'mem: 4'", 1, "with no space"),
        ("features = 'mem 4G'", 1, "join it to its name"),
        ("features = 'mem:4 mem:8'", 1, "keep one"),
        ("features = 'test.gpu:1'", 1, "offer `gpu` itself"),
        ("features = 4", 1, "a string or a list"),
        ("\n\nFeatures = []", 3, "unknown field `Features`, expected one of `features`"),
        ("[[rule]]\nname = 'a'\nneed = []", 3, "`needs`"),
        ("[[rule]]\nname = 'a'", 1, "give it `needs`, `priority` or `restart`"),
        ("[[rule]]\nname = 'a'\npriority = 101", 3, "from -100 to 100"),
        ("\n[[rule]]\nneeds = 'mem:1'", 2, "give it `name` or `feature`"),
        ("[[rule]]\nfeature = 'kvm:1'\nneeds = ''", 2, "write `kvm`"),
        ("[devices.d]\nproxy = '/dev/x'", 1, "as in \"d:2\""),
        ("[devices.gpu]\nunits = [['/dev/a'],\n['/dev/a']]", 3, "listed twice"),
        ("[devices.gpu]\nshared = ['dev/a']", 2, "start it with /"),
        ("[devices.gpu]\ndiscover = ['3dfx']", 2, "use \"nvidia\""),
        ("features = 'gpu:3'\n[devices.gpu]\nunits = [['/dev/a']]", 2, "take it out of `features`"),
        ("groups =\u{a0}'a'", 1, "replace its U+00A0"),
        ("groups = ['a.b']", 1, "cannot name a group"),
        ("[users.a]\nlimit = 'mem:1 gpu'", 2, "as in `gpu:2`"),
        ("[users.a]\nweight = 0", 2, "from 1 to 10"),
        ("[users.a]\nmax_builds = 0", 2, "from 1 to"),
        ("[users.a]\nlimits = 'mem:1'", 2, "`limit`"),
        ("\n[users.'ci-*']", 2, "write one whole name"),
        ("[unix_groups.'*']", 1, "[users.\"*\"]"),
        ("memory_reserve = 'half'", 1, "is not a size"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(
            error.starts_with(&format!("c.toml:{line}: ")) && error.contains(fix),
            "{text}: {error}"
        );
    }
    assert!(parse(b"\xff\xfef\0").unwrap_err().contains("UTF-16"));
    assert!(parse(b"\n# caf\xe9").unwrap_err().starts_with("c.toml:2: this line is not UTF-8"));
}

#[test]
fn the_host_fills_in_what_the_file_omits() {
    let offer = |text, memory| parse(text).unwrap().offer(8, memory).to_string();
    assert_eq!(offer("", 64 * GIB), "cpu:8,mem:60");
    assert_eq!(offer("", GIB), "cpu:8,mem:768M");
    assert_eq!(offer("memory_reserve = '0'", GIB), "cpu:8,mem:1");
    assert_eq!(offer("features = 'cpu:32 mem:2'", GIB), "cpu:32,mem:2");
}

#[test]
fn rules_win_resource_by_resource() {
    let more = "[[rule]]\nfeature = 'kvm'\nneeds = 'kvm:1'\n[[rule]]\nname = '*'\nneeds = 'cpu:2'";
    let config = parse(format!("{EXAMPLE}\n{more}")).unwrap();
    let needs =
        |name, declared| config.apply_rules(name, Role::Main, &Needs::of(declared)).to_string();
    assert_eq!(needs("chromium-140", "mem:1 matlab:1"), "cpu:16,matlab:1,mem:24");
    assert_eq!(needs("vm-test", "kvm mem:1"), "cpu:2,kvm:1,mem:1");
    assert_eq!(needs("ungoogled-chromium-140", "test.kvm"), "cpu:2,test.kvm");
}

fn merge(texts: &[&str]) -> Result<Config, String> {
    let paths = ["c.toml", "c.d/1.toml", "c.d/2.toml"].map(Path::new);
    let parts = paths.into_iter().zip(texts.iter().map(|text| text.as_bytes()));
    Config::merge(parts).map_err(|error| error.to_string())
}

#[test]
fn a_later_fragment_wins_and_leaves_the_rest() {
    let merged = merge(&[
        "features = 'cpu:2 mem:4 dongle:1'\nobserve_only = true\ncount_vms = true\nextra_tools = 'a'\n\
        daemon_users = 'one'\n[health]\nspeed = 2\n[devices.gpu]\nunits = [['/dev/a'], ['/dev/b']]",
        "features = 'mem:8'\nmax_tasks = 5\ntools = 'b'\n[devices.dongle]\nproxy = '/dev/d'",
        "observe_only = false\nmax_tasks = 6\ndaemon_users = 'two'\n\
        [health]\nmax_io_pressure = 1\n[devices.gpu]\nunits = [['/dev/a']]",
    ]);
    let whole = parse(
        "features = 'cpu:2 mem:8 dongle:1'\ncount_vms = true\ntools = 'a b'\nmax_tasks = 6\n\
        daemon_users = 'one two'\n[health]\nspeed = 2\nmax_io_pressure = 1\n\
        [devices.gpu]\nunits = [['/dev/a']]\n[devices.dongle]\nproxy = '/dev/d'",
    );
    assert_eq!(merged.unwrap(), whole.unwrap());
}

#[test]
fn a_later_fragments_rules_go_first_and_its_groups_count_everywhere() {
    let rule = |needs| format!("[[rule]]\nname = '*'\nneeds = '{needs}'\n");
    let last = format!("groups = 'bench'\n{}{}", rule("mem:3"), rule("mem:4"));
    let config = merge(&[&rule("mem:1 cpu:1 bench.kvm"), &rule("mem:2 cpu:2"), &last]).unwrap();
    let needs = config.apply_rules("p", Role::Main, &Needs::default());
    assert_eq!(needs.base.to_string(), "cpu:2,mem:3");
    assert!(needs.has(Some("bench"), "kvm"));
    let warnings = config.hopeless_rules(&Offer::of("cpu:2 mem:3 kvm"));
    assert!(
        matches!(&warnings[..], [only] if only.contains("line 5 of c.d/2.toml")),
        "{warnings:?}"
    );
}

#[test]
fn a_users_table_is_laid_over_that_of_each_user_and_of_an_earlier_file() {
    let usual =
        "[users.'*']\nlimit = 'mem:4'\nmax_builds = 2\n[users.a]\nweight = 2\nmax_builds = 3";
    let later = "[users.a]\nmax_builds = 5\n[users.b]\nlimit = []\n[users.c]\nlimit = 'mme:1'";
    let allowances = merge(&[usual, later]).unwrap().allowances;
    let of = |name: &str| {
        let account = Account { name: Some(name.to_owned()), ..Account::default() };
        let limits = allowances.limits_of(1000, &account);
        let words = crate::text::join(limits[&format!("user {name}")].words(), ",");
        (words, allowances.weight_of(&account))
    };
    assert_eq!(of("a"), ("builds at once:5,mem:4".to_owned(), 2));
    assert_eq!(of("b"), ("builds at once:2".to_owned(), 1));
    let warnings = allowances.idle_limits(&Offer::of("mem:1"));
    assert!(matches!(&warnings[..], [only] if only.contains("write `mem`")), "{warnings:?}");
}

#[test]
fn a_mistake_names_its_fragment_and_line() {
    for mistake in ["\nfeatures = 'mem:lots'", "\n[", "\ngroups = 'a.b'", "\n[devices.d]"] {
        let error = merge(&[EXAMPLE, mistake, "features = 'mem:1'"]).unwrap_err();
        assert!(error.starts_with("c.d/1.toml:2: "), "{error}");
    }
}

#[test]
fn fuzz_configuration() {
    let rest = "groups = 'a b'\nmemory_reserve = '1G'\nmax_tasks = 9\nmetrics_listen = 9750\nhistory = '/a'\n\
        [health]\nspeed = 1.5\nminimum_free_disk = '1'\n[devices.gpu]\ndiscover = ['amd']\n[[rule]]\nname = '*'\npriority = 1\n\
        [users.'*']\nlimit = 'mem:1'\n[unix_groups.a]\nweight = 2\nmax_builds = 3";
    crate::fuzz::bytes(
        &[include_bytes!("../../../examples/config.toml"), rest.as_bytes()],
        |bytes| {
            let config = Config::parse(std::path::Path::new("c"), bytes);
            if let Ok(config) = &config {
                config
                    .hopeless_rules(&config.offer(2, 1 << 30))
                    .iter()
                    .for_each(|it| crate::fuzz::assert_plain(it));
                config.apply_rules("chromium-1", Role::Source, &Default::default());
            }
            crate::fuzz::accepted(config)
        },
    );
}

#[test]
fn an_error_does_not_repeat_a_character_that_reorders_its_line() {
    let refusal = Config::parse(std::path::Path::new("c"), "groups = 'a\u{202e}b'".as_bytes());
    assert!(refusal.unwrap_err().to_string().starts_with("c:1: `a?b` cannot name a group"));
}

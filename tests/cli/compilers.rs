//! Real compilers under a private agent. `scripts/test-peers` runs these, as root.

use super::*;

/// A job that never ends takes the one core, so every other must wait.
const WITH_THE_CORE_TAKEN: &str = r#"
    await() { until buildgovernor why build | grep -q -- "$1"; do sleep 0.02; done; }
    take_the_core() {
        cp "$(command -v sha256sum)" f951; ./f951 /dev/zero & hog=$!
        until [ "$(cut -d' ' -f14 /proc/$hog/stat)" -gt 30 ]; do sleep 0.02; done
    }
    for n in $(seq 100); do
        echo "long f$n(long *v, int n) { long s = 0; while (n--) s += v[n] % (n ^ $n); return s; }"
    done >a.c
    echo 'int main(void) { return 0; }' >>a.c
"#;

fn in_a_build(needs: &str, script: &str) -> Outcome {
    under("features = 'cpu:1 mem:8'", needs, script)
}

fn under(config: &str, needs: &str, script: &str) -> Outcome {
    let script = format!("{WITH_THE_CORE_TAKEN}{script}");
    let run = format!("buildgovernor run --name build --need '{needs}' -- sh -e script");
    let files = [("c.toml", config), ("script", &script)];
    let outcome = shell_for(300, &files, &format!("buildgovernor daemon --config c.toml -- {run}"));
    assert_eq!(outcome.code, Some(0));
    outcome
}

#[test]
#[ignore = "needs root and clang"]
fn real_tools_are_held_behind_their_wrappers() {
    let script = r#"mkdir bin; echo 'fn main() {}' >a.rs; gcc -O2 -flto -c a.c -o lto.o; gcc -c a.c -o plain.o
        for tool in gcc g++ clang rustc ld; do
            printf '#!/usr/bin/env bash\nset -eu\n"%s" "$@"\nexit\n' "$(command -v $tool)" >bin/$tool
        done
        chmod +x bin/*
        is_held() {
            # A short job can end before it is held, so it is repeated, under a name that is new to the agent.
            take_the_core; touch again
            (while [ -e again ]; do made=$(mktemp -u madeXXXXXX); $2 -o $made; rm $made; done) & job=$!
            await "running (f951.* 1 held ($1"
            until pgrep --pgroup 0 --runstates t >/dev/null; do sleep 0.02; done
            rm again; kill $hog; wait $job; echo held
        }
        for from in '' bin/; do
            is_held cc1 "${from}gcc -O2 -c a.c"
            is_held cc1plus "${from}g++ -O2 -pipe -include map -c a.c"
            is_held clang "${from}clang -O2 -c a.c"
            is_held ld.bfd "${from}gcc ${from:+-B$from} -static plain.o -Wl,--whole-archive -lstdc++ -Wl,--no-whole-archive -lm"
            is_held '\(lto1\|ld.bfd\)' "${from}gcc ${from:+-B$from} -O2 -flto -rdynamic lto.o"
            is_held rustc "${from}rustc -O a.rs"
        done"#;
    assert_eq!(in_a_build("", script).stdout, "held\n".repeat(12));
}

#[test]
#[ignore = "needs root and strace"]
fn a_traced_or_timed_compiler_does_not_wait() {
    let script = "take_the_core; strace -f -o trace gcc -O2 -c a.c; grep -q 'execve.*cc1' trace
        timeout 100 gcc -O2 -c a.c; kill $hog";
    in_a_build("", script);
}

/// It traces its own process at the end, and fails if it cannot.
#[test]
#[ignore = "needs root"]
fn a_tool_with_a_leak_sanitizer_passes() {
    let script = r#"echo 'int main(void) { while (access("go", 0)); for (volatile long n = 0; n < 20000000; n++); }' >b.c
        gcc -include unistd.h -fsanitize=leak b.c -o cc1; take_the_core
        seq 24 | xargs -n 1 -P 8 ./cc1 & all=$!
        await ' 8 held'; touch go; kill $hog; wait $all"#;
    assert!(!in_a_build("", script).stderr.contains("Sanitizer"));
}

#[test]
#[ignore = "needs root"]
fn ten_thousand_jobs_at_once_all_end() {
    let script = r#"cat >b.c <<'END'
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
int main(int count, char **words) {
    int ends[2], status, passed = 0;
    if (count > 1) return read(0, &status, 1);
    if (pipe(ends) || dup2(ends[0], 0)) return 1;
    for (int n = 0; n < 10000; n++)
        if (!vfork()) close(ends[1]), execl("cc1", "cc1", "wait", NULL), _exit(1);
    close(ends[1]);
    while (wait(&status) > 0) passed += status == 0;
    printf("%d\n", passed);
}
END
        gcc -static b.c -o cc1; cp cc1 make; ./make"#;
    assert_eq!(in_a_build("", script).stdout, "10000\n");
}

/// Each compiler takes about 130 MiB.
#[test]
#[ignore = "needs root"]
fn a_declaration_is_fitted_into_whatever_the_job_count() {
    let script = r#"printf '#define TEN(x) x x x x x x x x x x\nlong size = sizeof TEN(TEN(TEN(TEN("%s"))));\n' "$(seq -s '' 1127)" >big.c
        for n in $(seq 12); do cp big.c $n.c; done
        make -s -j64 $(seq -f %g.o 12); ls *.o | wc -l"#;
    assert_eq!(in_a_build("mem:256M", script).stdout, "12\n");
}

/// Each takes about 200 MiB, where the one before them suggests 30.
#[test]
#[ignore = "needs root"]
fn a_job_that_the_agent_has_rewound_makes_the_same_file() {
    let script = r#"echo 'std::string text(int n) { return std::to_string(n); }' >b.cc
        compile() { g++ -std=c++20 -include bits/stdc++.h -c b.cc -o $1.o; }
        g++ -O2 -c a.c; compile one & compile two; wait $!
        compile alone; cmp alone.o one.o; cmp alone.o two.o"#;
    let outcome = under("features = 'cpu:2 mem:8'", "mem:256M", script);
    assert!(outcome.stderr.contains("will begin again"));
}

#[test]
#[ignore = "needs root"]
fn the_configuration_chooses_the_tools() {
    let script = r#"cp "$(command -v sha256sum)" cc1; cp cc1 javac
        ./cc1 /dev/zero & usual=$!; ./javac /dev/zero & one=$!; ./javac /dev/zero & two=$!
        await '1 running (javac.* 1 held (javac'; kill $usual $one $two"#;
    under("features = 'cpu:1'\ntools = []\nextra_tools = ['javac']", "", script);
}

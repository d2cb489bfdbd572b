//! Holds the manual against the program.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{shell, under_agent};

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn read(path: &str) -> String {
    fs::read_to_string(in_checkout(path)).unwrap()
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

fn pages() -> Vec<(PathBuf, String)> {
    let files = ["docs", "README.md", "CHANGELOG.md"].map(|it| files_under(&in_checkout(it)));
    let pages =
        files.concat().into_iter().filter(|path| path.extension().is_some_and(|kind| kind == "md"));
    pages.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn between<'a>(text: &'a str, start: &'a str, end: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(start).skip(1).filter_map(move |rest| Some(rest.split_once(end)?.0))
}

fn blocks(language: &str) -> Vec<String> {
    let fence = format!("```{language}\n");
    let of_page = |(_, text): &(PathBuf, String)| {
        Vec::from_iter(between(text, &fence, "```").map(str::to_owned))
    };
    let blocks: Vec<String> = pages().iter().flat_map(of_page).collect();
    assert!(!blocks.is_empty(), "there is no {language}");
    blocks
}

#[test]
fn it_stays_short() {
    let words: usize = pages().iter().map(|(_, text)| text.split_whitespace().count()).sum();
    assert!(words < 18_000, "it has {words} words");
}

#[test]
fn its_commands_parse() {
    let (scripts, sessions) = (blocks("sh").concat(), blocks("console").concat());
    let typed = sessions.lines().filter(|line| line.starts_with("$ "));
    let lines = scripts.lines().chain(typed).filter(|line| !line.contains("VM_SHELL"));
    let commands: Vec<&str> =
        lines.filter_map(|line| Some(line.split_once("buildgovernor ")?.1)).collect();
    assert!(commands.len() > 10, "the examples were not found: {commands:?}");
    for command in commands {
        let own = command.split(['#', '>', ')']).next().unwrap().split(" -- ").next().unwrap();
        // What comes before --help is parsed, and nothing is done.
        assert_eq!(shell(&[], &format!("buildgovernor {own} --help")).code, Some(0), "{command}");
    }
}

#[test]
fn its_configurations_are_valid() {
    for text in blocks("toml") {
        assert_eq!(shell(&[("c.toml", &text)], "buildgovernor check-config c.toml").code, Some(0));
    }
}

#[test]
fn its_json_has_the_fields_that_the_program_writes() {
    let script = "buildgovernor run --need mem:1 -- sh -c 'buildgovernor status --json; cat $BUILDGOVERNOR_DIR/grant'";
    let written = under_agent("features = 'mem:1'", script).stdout;
    let fields = |text: &str| {
        let keys = |object: &Value| object.as_object().map(|it| Vec::from_iter(it.keys().cloned()));
        let values =
            serde_json::Deserializer::from_str(text).into_iter::<Value>().map(Result::unwrap);
        let mut all: Vec<_> = values.flat_map(|it| [keys(&it), keys(&it["grants"][0])]).collect();
        all.sort();
        all
    };
    assert_eq!(fields(&blocks("json").concat()), fields(&written));
}

#[test]
fn its_references_are_complete() {
    let commands = read("docs/commands.md");
    let help = shell(&[], "buildgovernor --help").stdout;
    let listed = help.lines().filter(|line| line.starts_with("  "));
    let names: Vec<&str> = listed.filter_map(|line| line.split_whitespace().next()).collect();
    assert!(names.len() > 20);
    for name in names {
        assert!(commands.contains(&format!("`{name}")), "{name}");
    }
    let dbus = read("docs/dbus.md");
    for interface in ["Governor1", "Grant1"] {
        let xml = &read(&format!("dist/org.buildgovernor.{interface}.xml"));
        for kind in ["<method name=\"", "<property name=\"", "<signal name=\""] {
            between(xml, kind, "\"")
                .for_each(|name| assert!(dbus.contains(&format!("`{name}")), "{name}"));
        }
    }
    for (table, page) in [
        ("", "configuration"),
        ("[[rule]]", "configuration"),
        ("[health]", "fleet"),
        ("[devices.a]", "devices"),
    ] {
        // The refusal of an unknown key lists the known ones.
        let text = format!("{table}\nunknown = 1");
        let refusal = shell(&[("c.toml", &text)], "buildgovernor check-config c.toml").stderr;
        let page = read(&format!("docs/{page}.md"));
        let keys: Vec<&str> = between(&refusal, " `", "`").skip(1).collect();
        assert!(keys.len() > 3, "{refusal}");
        for key in keys {
            assert!(
                [format!("`{key}`"), format!("[{key}"), format!("{key} = ")]
                    .iter()
                    .any(|it| page.contains(it)),
                "{key}"
            );
        }
    }
}

#[test]
fn its_links_lead_somewhere() {
    let anchor = |heading: &str| {
        let kept = |c: &char| c.is_alphanumeric() || " -_".contains(*c);
        String::from_iter(heading.chars().filter(kept)).trim().to_lowercase().replace(' ', "-")
    };
    for (page, text) in pages() {
        for link in between(&text, "](", ")").filter(|link| !link.starts_with("https:")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading =
                |text: String| text.lines().any(|it| it.starts_with('#') && anchor(it) == wanted);
            let is_there = target.exists()
                && (wanted.is_empty() || fs::read_to_string(target).is_ok_and(has_heading));
            assert!(is_there, "{}: {link}", page.display());
        }
    }
}

#[test]
fn the_tests_that_it_names_exist() {
    let sources =
        ["src", "governor/src", "tests/cli"].map(|it| files_under(&in_checkout(it))).concat();
    let sources = String::from_iter(sources.iter().map(|path| fs::read_to_string(path).unwrap()));
    let tables = read("docs/promises.md") + &read("docs/security.md");
    let rows = between(&tables, "| Held by |\n", "\n\n").flat_map(str::lines);
    let names: Vec<&str> = rows
        .filter_map(|row| row.rsplit('|').nth(1))
        .flat_map(|cell| cell.split('`').skip(1).step_by(2))
        .collect();
    assert!(names.len() > 50);
    for name in names {
        let (text, function) = match name.split_once("::") {
            Some((topic, function)) => (&read(&format!("vm-tests/cases/{topic}.rs")), function),
            None => (&sources, name),
        };
        assert!(text.contains(&format!("fn {function}(")), "{name}");
    }
}

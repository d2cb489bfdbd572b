//! Bazel: its spelling of needs, and the flags and platform that describe a host to it.

use std::collections::BTreeSet;
use std::io::BufRead;

use anyhow::{Context, Result, ensure};
use governor::feature::{Amounts, CPU, DISK, MEM, MIB, Offer, split_list};
use governor::text::{join, label};
use serde::Deserialize;
use serde_json::from_str;

const MEMORY: &str = "memory";

/// Our word for one of Bazel's, or nothing if it is not one.
///
/// Bazel has `resources:gpu:1` as a tag, and `resources:gpu` or `test.resources:gpu` as a property
/// whose value is the amount. It counts memory in MB, and allows fractions.
fn translate(word: &str) -> Result<Option<String>> {
    let Some(rest) = word.strip_prefix("test.").unwrap_or(word).strip_prefix("resources:") else {
        return Ok(None);
    };
    let (name, amount) = rest.split_once([':', '=']).unwrap_or((rest, "1"));
    let amount = amount.trim().parse::<f64>().ok().filter(|amount| (0.0..1e15).contains(amount));
    let wrong = || format!("`{}` has no amount; write one, as in resources:gpu:1", label(word));
    Ok(Some(match (name, amount.with_context(wrong)?.ceil() as u64) {
        (_, 0) => String::new(),
        (MEMORY, megabytes) => format!("{MEM}:{megabytes}M"),
        (_, amount) => format!("{name}:{amount}"),
    }))
}

/// Splits the words into ours, which are needs, and Bazel's, which are hints, since Bazel only
/// schedules by them.
pub fn needs_and_hints(lists: &[String]) -> Result<(Vec<String>, Vec<String>)> {
    let (mut needs, mut hints): (Vec<String>, Vec<String>) = Default::default();
    for word in lists.iter().flat_map(|list| split_list(list)) {
        match translate(word)? {
            Some(hint) => hints.push(hint),
            None => needs.push(word.to_owned()),
        }
    }
    Ok((needs, hints))
}

#[derive(Deserialize)]
struct Target {
    rule: Option<Rule>,
}

#[derive(Deserialize)]
struct Rule {
    name: String,
    #[serde(default)]
    attribute: Vec<Attribute>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Attribute {
    name: String,
    #[serde(default)]
    string_list_value: Vec<String>,
    #[serde(default)]
    string_dict_value: Vec<Property>,
}

#[derive(Deserialize)]
struct Property {
    key: String,
    value: String,
}

/// From what `bazel query --output=streamed_jsonproto` prints. Bazel shows a test no tags.
/// Nothing, if the target is not there.
pub fn hints_of_target(query: impl BufRead, target: &str) -> Result<Option<Vec<String>>> {
    let plain = |name: &str| name.trim_start_matches('@').to_owned();
    let wanted = plain(target);
    for (index, line) in query.lines().enumerate() {
        let line = line?;
        if !line.contains(&wanted) {
            continue;
        }
        let wrong = || format!("line {} is not from --output=streamed_jsonproto", index + 1);
        let found: Target = from_str(line.trim_start_matches('\u{feff}')).with_context(wrong)?;
        if let Some(rule) = found.rule.filter(|rule| plain(&rule.name) == wanted) {
            return hints_of_rule(rule).map(Some);
        }
    }
    Ok(None)
}

fn hints_of_rule(rule: Rule) -> Result<Vec<String>> {
    // `cpu:4` is Bazel's older tag.
    let of_tag =
        |tag: String| if tag.starts_with("cpu:") { format!("resources:{tag}") } else { tag };
    let of_property = |Property { key, value }| format!("{key}:{value}");
    let words = rule.attribute.into_iter().flat_map(|it| match it.name.as_str() {
        "tags" => it.string_list_value.into_iter().map(of_tag).collect(),
        "exec_properties" => it.string_dict_value.into_iter().map(of_property).collect(),
        _ => Vec::new(),
    });
    words.filter_map(|word| translate(&word).transpose()).collect()
}

/// `wrapper` is split by Bazel, and then by a shell.
pub fn bazelrc(totals: &Amounts, wrapper: &[String]) -> Result<String> {
    let resource = |(name, amount): (&str, u64)| match name {
        MEM => format!("build --local_resources={MEMORY}={}\n", amount / MIB),
        DISK => format!("build --local_resources={DISK}={}\n", amount >> 30),
        _ => format!("build --local_resources={name}={amount}\n"),
    };
    for word in wrapper {
        ensure!(
            !word.contains(|c: char| c.is_control() || "'\"\\".contains(c)),
            "Bazel cannot be given a path with a quote or a backslash, as in {}",
            label(word)
        );
    }
    // Bazel's sandbox has a /tmp of its own, into which it mounts only directories.
    let in_tmp = wrapper.iter().filter(|word| word.starts_with("/tmp/"));
    let hidden: BTreeSet<&str> = in_tmp.filter_map(|path| Some(path.rsplit_once('/')?.0)).collect();
    let mounts: String =
        hidden.iter().map(|path| format!("test --sandbox_add_mount_pair='{path}'\n")).collect();
    let wrapper = join(wrapper.iter().map(|word| format!("'{word}'")), " ");
    let resources: String = totals.iter().filter(|(_, amount)| *amount > 0).map(resource).collect();
    Ok(format!(
        "{resources}{mounts}test --run_under=\"{wrapper}\"\ntest --test_env=BUILDGOVERNOR_SOCKET\n"
    ))
}

/// A BUILD file, with a constraint for each feature beyond those that every host has.
pub fn platform(offer: &Offer) -> String {
    let names: BTreeSet<String> = offer.features().map(|feature| feature.name).collect();
    let names = || names.iter().filter(|name| ![CPU, MEM, DISK].contains(&name.as_str()));
    let constraint = |name: &String| {
        format!(
            "constraint_setting(name = \"offers_{name}\")\n\n\
             constraint_value(\n    name = \"has_{name}\",\n    constraint_setting = \":offers_{name}\",\n)\n\n"
        )
    };
    format!(
        "package(default_visibility = [\"//visibility:public\"])\n\n{}\
         platform(\n    name = \"host\",\n    constraint_values = [{}],\n    \
         parents = [\"@bazel_tools//tools:host_platform\"],\n)\n",
        String::from_iter(names().map(constraint)),
        join(names().map(|name| format!("\":has_{name}\"")), ", ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_spellings_may_be_mixed() {
        let list =
            "resources:gpu:1,test.resources:card resources:memory:511.5 test.resources:cpu=0.5 kvm";
        let (needs, hints) = needs_and_hints(&[list.to_owned()]).unwrap();
        assert_eq!(needs, ["kvm"]);
        assert_eq!(hints, ["gpu:1", "card:1", "mem:512M", "cpu:1"]);
        assert!(needs_and_hints(&["resources:gpu:some".to_owned()]).is_err());
    }

    #[test]
    fn a_target_has_the_needs_of_its_own_tags_and_properties() {
        let query = r#"{"rule":{"name":"//a:bc","attribute":[{"name":"tags","stringListValue":["resources:no:1"]}]}}
            {"rule":{"name":"//a:b","attribute":[{"name":"tags","stringListValue":["manual","cpu:2","resources:gpu:1"]},{"name":"args","stringListValue":["resources:no:1"]},{"name":"exec_properties","stringDictValue":[{"key":"test.resources:card","value":"2"},{"key":"os","value":"linux"}]}]}}"#;
        assert_eq!(
            hints_of_target(query.as_bytes(), "@@//a:b").unwrap().unwrap(),
            ["cpu:2", "gpu:1", "card:2"]
        );
        assert!(hints_of_target(query.as_bytes(), "//a:new").unwrap().is_none());
    }

    #[test]
    fn fuzz_bazel() {
        governor::fuzz::text(&["resources:gpu:1,test.resources:memory=511.5 kvm"], |list| {
            governor::fuzz::accepted(needs_and_hints(&[list.to_owned()]))
        });
        let query = br#"{"rule":{"name":"//a","attribute":[{"name":"tags","stringListValue":["cpu:2"]},{"name":"exec_properties","stringDictValue":[{"key":"resources:a","value":"2"}]}]}}"#;
        governor::fuzz::bytes(&[query], |query| {
            governor::fuzz::accepted(hints_of_target(query, "//a"))
        });
    }
}

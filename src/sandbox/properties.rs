//! What concerns us in a Guix derivation's `#:properties`, an association list as Guile
//! writes it. The other entries may hold anything, so this only follows brackets and strings.

use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Result, bail};

const NOT_STRINGS: &str =
    "its `buildgovernor` property must be strings, as in (buildgovernor . \"mem=4 cpu=2\")";

#[derive(Debug, PartialEq)]
enum Token {
    Open,
    Close,
    Text(String),
    Atom(String),
}

pub(super) fn needs(alist: &str) -> Result<Vec<String>> {
    let mut characters = alist.chars().peekable();
    let mut needs: Vec<String> = Vec::new();
    let mut depth: usize = 0;
    let (mut at_key, mut ours) = (false, false);
    while let Some(token) = next_token(&mut characters) {
        let is_key = std::mem::take(&mut at_key);
        match token {
            Token::Open => {
                depth += 1;
                at_key = depth == 2;
            }
            Token::Close => {
                depth = depth.saturating_sub(1);
                ours &= depth >= 2;
            }
            Token::Atom(key) if is_key => ours = key == "buildgovernor",
            Token::Text(list) if ours => needs.push(list),
            Token::Atom(atom) if ours && atom != "." => bail!(NOT_STRINGS),
            Token::Text(_) | Token::Atom(_) => {}
        }
    }
    Ok(needs)
}

pub(super) fn is_graft(alist: &str) -> bool {
    alist.contains("(type . graft)")
}

fn next_token(characters: &mut Peekable<Chars<'_>>) -> Option<Token> {
    match characters.find(|c| !c.is_whitespace())? {
        '(' => Some(Token::Open),
        ')' => Some(Token::Close),
        '"' => {
            let mut text = String::new();
            loop {
                text.push(match characters.next()? {
                    '"' => return Some(Token::Text(text)),
                    '\\' if characters.next_if(|c| "ntr".contains(*c)).is_some() => ' ',
                    '\\' => characters.next()?,
                    plain => plain,
                });
            }
        }
        first => {
            let mut atom = String::from(first);
            // A character such as #\( and a symbol such as #{a (b}# may hold what ends other atoms.
            let is_quoted =
                |atom: &str| atom == "#\\" || (atom.starts_with("#{") && !atom.ends_with("}#"));
            let ends = |c: char| c.is_whitespace() || "()\"".contains(c);
            while let Some(next) = characters.next_if(|c| is_quoted(&atom) || !ends(*c)) {
                atom.push(next);
            }
            Some(Token::Atom(atom))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_our_own_entry_counts() {
        let others = r#"(type . graft) (a #\( #\" #{x )"}# "(\"") (b (buildgovernor . "mem=9"))"#;
        assert_eq!(needs(&format!("({others})")).unwrap(), [""; 0]);
        assert_eq!(
            needs(&format!(r#"({others} (buildgovernor . "mem=4\ncpu=2") (c . "d"))"#)).unwrap(),
            ["mem=4 cpu=2"]
        );
        assert_eq!(needs(r#"((buildgovernor "mem=4" "cpu=2"))"#).unwrap(), ["mem=4", "cpu=2"]);
        assert!(
            needs("((buildgovernor (mem . 4)))")
                .unwrap_err()
                .to_string()
                .contains("must be strings")
        );
    }

    proptest! {
        #![proptest_config(governor::seeded(512))]

        #[test]
        fn nothing_is_found_in_noise(noise in r##"[()"#\\{}. aé]{0,40}"##) {
            prop_assert!(needs(&noise).unwrap().is_empty());
        }
    }
}

//! What Nix writes to its build hook. A number is 8 bytes, least first; a string is its length and
//! its bytes, padded to 8; a list is its length and its strings.

use std::io::{self, Read};
use std::time::Duration;

use governor::Request;
use serde::{Deserialize, Serialize};

const MAX_STRING_BYTES: u64 = 64 << 20;
const MAX_ITEMS: u64 = 1 << 16;

/// In Nix's order. They are passed on as bytes, whatever their encoding.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings(Vec<(Vec<u8>, Vec<u8>)>);

/// Nix's question about one derivation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub has_local_slot: bool,
    pub system: String,
    pub derivation: String,
    pub features: Vec<String>,
}

impl Settings {
    pub fn read(input: &mut impl Read) -> io::Result<Self> {
        let mut settings = Self::default();
        while read_number(input, 1)? == 1 {
            settings.0.push((read_bytes(input)?, read_bytes(input)?));
        }
        Ok(settings)
    }

    pub fn get(&self, name: &str) -> String {
        let value = self.0.iter().rfind(|(known, _)| known == name.as_bytes());
        value.map(|(_, value)| String::from_utf8_lossy(value).into_owned()).unwrap_or_default()
    }

    pub fn encode_with_builders(&self, builders: &str) -> Vec<u8> {
        let setting = |name: &[u8], value: &[u8]| [number(1), string(name), string(value)].concat();
        let others = self.0.iter().filter(|(name, _)| name != b"builders");
        let others = others.flat_map(|(name, value)| setting(name, value));
        others.chain(setting(b"builders", builders.as_bytes())).chain(number(0)).collect()
    }
}

impl Attempt {
    /// Nothing once Nix has no more to ask.
    pub fn read(input: &mut impl Read) -> io::Result<Option<Self>> {
        match read_bytes(input) {
            Ok(word) if word == b"try" => {}
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
            _ => return Ok(None),
        }
        let has_local_slot = read_number(input, 1)? == 1;
        let (system, derivation) = (read_text(input)?, read_text(input)?);
        let features = (0..read_number(input, MAX_ITEMS)?).map(|_| read_text(input));
        let features = features.collect::<io::Result<_>>()?;
        Ok(Some(Self { has_local_slot, system, derivation, features }))
    }

    pub fn encode(&self) -> Vec<u8> {
        let Self { has_local_slot, system, derivation, features } = self;
        let start = [string("try"), number((*has_local_slot).into()), string(system)];
        let rest = [string(derivation), number(features.len())];
        start.into_iter().chain(rest).chain(features.iter().map(string)).flatten().collect()
    }

    /// For a reservation that lasts this long.
    pub fn request(&self, lifetime: Duration) -> Request {
        let (key, name) = self.hash_and_name();
        let (key, name, needs) = (Some(key.into()), Some(name.into()), self.features.clone());
        Request { name, needs, key, lifetime, is_derivation: true, ..Request::default() }
    }

    /// From `/nix/store/HASH-NAME.drv`.
    pub fn hash_and_name(&self) -> (&str, &str) {
        let file = self.derivation.rsplit('/').next().unwrap_or_default();
        let stem = file.strip_suffix(".drv").unwrap_or(file);
        stem.split_once('-').unwrap_or((stem, stem))
    }
}

fn read_number(input: &mut impl Read, most: u64) -> io::Result<u64> {
    let mut bytes = [0u8; 8];
    input.read_exact(&mut bytes)?;
    let number = Some(u64::from_le_bytes(bytes)).filter(|number| *number <= most);
    number.ok_or_else(|| io::Error::other("this is not the protocol of Nix's `build-hook`"))
}

fn read_bytes(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let length = read_number(input, MAX_STRING_BYTES)? as usize;
    let mut bytes = vec![0u8; length.next_multiple_of(8)];
    input.read_exact(&mut bytes)?;
    bytes.truncate(length);
    Ok(bytes)
}

fn read_text(input: &mut impl Read) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&read_bytes(input)?).into_owned())
}

fn number(number: usize) -> Vec<u8> {
    (number as u64).to_le_bytes().into()
}

fn string(text: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = [&number(text.as_ref().len()), text.as_ref()].concat();
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    bytes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(governor::seeded(256))]

        #[test]
        fn what_is_passed_on_reads_back(builders: String, system: String, features: Vec<String>, has_local_slot: bool) {
            let attempt = Attempt { has_local_slot, system, derivation: "/s/a-b-1.drv".into(), features };
            let settings = Settings(vec![(b"builders".into(), b"old".into()), (b"a".into(), b"b".into())]);
            let bytes = [settings.encode_with_builders(&builders), attempt.encode()].concat();
            let input = &mut bytes.as_slice();
            let read = Settings::read(input).unwrap();
            prop_assert_eq!((read.get("builders"), read.get("a")), (builders, "b".to_owned()));
            prop_assert_eq!(attempt.hash_and_name(), ("a", "b-1"));
            prop_assert_eq!(Attempt::read(input).unwrap(), Some(attempt));
            prop_assert_eq!(Attempt::read(input).unwrap(), None);
        }
    }

    #[test]
    fn a_vast_length_is_refused() {
        assert!(Attempt::read(&mut [0xffu8; 16].as_slice()).is_err());
    }

    #[test]
    fn fuzz_hook_protocol() {
        let attempt = Attempt {
            derivation: "/s/a-b.drv".into(),
            features: vec!["kvm".into()],
            ..Attempt::default()
        };
        let example = [Settings::default().encode_with_builders("a"), attempt.encode()].concat();
        governor::fuzz::bytes(&[&example], |mut input| {
            let read = Settings::read(&mut input).and_then(|_| Attempt::read(&mut input));
            if let Ok(Some(attempt)) = &read {
                assert_eq!(
                    Attempt::read(&mut attempt.encode().as_slice()).unwrap().as_ref(),
                    Some(attempt)
                );
                attempt.hash_and_name();
            }
            governor::fuzz::accepted(read)
        });
    }
}

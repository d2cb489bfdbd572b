//! Where ssh finds a machine.

use anyhow::{Context, Result, ensure};
use governor::text::label;

use super::Machine;
use super::machines::decode_host_key;

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub user: Option<String>,
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: Option<u16>,
    pub key: Option<String>,
    /// Decoded.
    pub host_key: Option<String>,
}

impl Address {
    /// Nothing for a store that ssh does not lead to, such as `daemon` or a path.
    pub fn of(machine: &Machine) -> Result<Option<Self>> {
        let (base, query) = machine.uri.split_once('?').unwrap_or((&machine.uri, ""));
        let authority = match base.split_once("://") {
            Some(("ssh" | "ssh-ng" | "mounted-ssh-ng", rest)) => rest.trim_end_matches('/'),
            Some((scheme, _)) => {
                let is_lower = scheme == scheme.to_ascii_lowercase();
                ensure!(is_lower, "Nix knows no `{}://`; write it in lower case", label(scheme));
                return Ok(None);
            }
            None if base.contains('/') || ["", "auto", "daemon", "local"].contains(&base) => {
                return Ok(None);
            }
            None => base,
        };
        let wrong = || format!("`{}` is not of the form ssh://user@host:port", label(&machine.uri));
        let (user, server) = authority.rsplit_once('@').unzip();
        let server = server.unwrap_or(authority);
        let (host, port) = match server.rsplit_once(':') {
            Some((host, port)) if !host.contains(':') || host.ends_with(']') => (host, Some(port)),
            _ => (server, None),
        };
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        ensure!(user.into_iter().chain([host]).all(is_plain), wrong());
        let parameter = |name: &str| {
            query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
        };
        let host_key = machine.host_key.as_deref().or(parameter("base64-ssh-public-host-key"));
        Ok(Some(Self {
            user: user.map(str::to_owned),
            host: host.to_owned(),
            port: port.map(|port| port.parse().ok().with_context(wrong)).transpose()?,
            key: machine.key.as_deref().or(parameter("ssh-key")).map(str::to_owned),
            host_key: host_key.map(decode_host_key).transpose()?,
        }))
    }
}

/// Whether the name is safe to use: ssh cannot take it for an option, and it has no syntax of a
/// distcc host list.
fn is_plain(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('-')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:%".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(entry: &str) -> Result<Option<Address>> {
        Address::of(&Machine::parse(entry).unwrap())
    }

    #[test]
    fn every_form_of_ssh_uri_is_understood() {
        let parts = |entry| address(entry).unwrap().map(|at| (at.user, at.host, at.port, at.key));
        let some = |text: &str| Some(text.to_owned());
        assert_eq!(parts("big - /k"), Some((None, "big".into(), None, some("/k"))));
        assert_eq!(
            parts("ssh-ng://me@[::1]:2222?compress=true&ssh-key=/q"),
            Some((some("me"), "::1".into(), Some(2222), some("/q")))
        );
        assert_eq!(parts("ssh://fe80::1"), Some((None, "fe80::1".into(), None, None)));
        for other in ["daemon", "local?root=/a", "/srv/store", "unix:///run/socket"] {
            assert_eq!(parts(other), None);
        }
    }

    #[test]
    fn a_host_cannot_be_an_option() {
        for entry in ["ssh://-oProxyCommand=x", "ssh://-l@a", "ssh://", "a:port", "a\"b", "SSH://a"]
        {
            assert!(address(entry).is_err(), "{entry}");
        }
    }
}

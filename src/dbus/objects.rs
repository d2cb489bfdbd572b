//! The objects on the bus: their paths, properties, introspection and signals.

use std::collections::{BTreeMap, HashMap};

use governor::feature::Amounts;
use governor::{Change, GrantView, HostView, Id};
use zbus::Message;
use zbus::zvariant::{ObjectPath, OwnedObjectPath, Value};

use super::{GRANT_INTERFACE, GRANTS_PATH, INTERFACES, NAME, OBJECT_MANAGER, PATH, PROPERTIES};
use crate::agent::Signal;

pub(super) type Properties = BTreeMap<&'static str, Value<'static>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Object {
    /// A step on the way to the governor, with the name of the next.
    Above(&'static str),
    Governor,
    Grants,
    Grant(Id),
}

impl Object {
    pub fn at(path: &str) -> Option<Self> {
        match path {
            "/" => Some(Self::Above("org")),
            "/org" => Some(Self::Above("buildgovernor")),
            "/org/buildgovernor" => Some(Self::Above("Governor1")),
            PATH => Some(Self::Governor),
            GRANTS_PATH => Some(Self::Grants),
            _ => path.strip_prefix(GRANTS_PATH)?.strip_prefix('/')?.parse().ok().map(Self::Grant),
        }
    }

    pub fn introspect(self, grants: impl Iterator<Item = Id>) -> String {
        let own = |xml: &'static str| xml.split_once("<node>\n")?.1.strip_suffix("</node>\n");
        let [governor, grant] = INTERFACES.map(|(_, xml)| own(xml).unwrap_or_default());
        let child = |name: &dyn std::fmt::Display| format!("  <node name=\"{name}\"/>\n");
        let rest: String = match self {
            Self::Above(next) => child(&next),
            Self::Governor => {
                [include_str!("object-manager.xml"), governor, &child(&"grants")].concat()
            }
            Self::Grants => grants.map(|id| child(&id)).collect(),
            Self::Grant(_) => grant.to_owned(),
        };
        format!("<node>\n{}{rest}</node>\n", include_str!("standard-interfaces.xml"))
    }
}

pub fn grant_path(id: Id) -> OwnedObjectPath {
    ObjectPath::from_string_unchecked(format!("{GRANTS_PATH}/{id}")).into()
}

fn dictionary<T>(entries: impl IntoIterator<Item = (String, T)>) -> Value<'static>
where
    HashMap<String, T>: Into<Value<'static>>,
{
    entries.into_iter().collect::<HashMap<String, T>>().into()
}

fn amounts(amounts: &Amounts) -> Value<'static> {
    dictionary(amounts.iter().map(|(name, amount)| (name.to_owned(), amount)))
}

pub(super) fn host_properties(host: HostView) -> Properties {
    Properties::from([
        ("Capacity", amounts(&host.capacity)),
        ("Remaining", amounts(&host.remaining)),
        ("Features", host.features.into()),
        ("Waiting", host.waiting.into()),
        ("Load", host.load.into()),
        ("Overloaded", host.overloaded.into()),
        ("Accepting", host.accepting.into()),
        ("Drained", host.drained.into()),
        ("Paused", host.paused.into()),
        ("Offer", host.offer.into()),
        ("Groups", host.groups.into()),
        ("Running", host.running.into()),
        ("OverloadThreshold", host.overload_threshold.unwrap_or(0.0).into()),
        ("FreeDisk", host.free_disk.into()),
        ("MinimumFreeDisk", host.minimum_free_disk.into()),
        ("Pressure", dictionary(host.pressure)),
        ("Speed", host.speed.into()),
        ("Reason", host.reason.into()),
        ("StoppedDaemons", host.stopped_daemons.into()),
    ])
}

pub(super) fn grant_properties(grant: &GrantView) -> Properties {
    Properties::from([
        ("Id", grant.id.into()),
        ("Name", grant.name.clone().into()),
        ("Source", grant.source.name().into()),
        ("Uid", grant.uid.into()),
        ("User", grant.user.into()),
        ("State", grant.state.name().into()),
        ("Needs", grant.needs.clone().into()),
        ("Held", amounts(&grant.held)),
        ("Groups", grant.groups.clone().into()),
        ("Units", dictionary(grant.units.clone())),
        ("Handles", dictionary(grant.handles.clone())),
        ("Place", grant.place.into()),
        ("Jobs", grant.jobs.into()),
        ("Paused", grant.paused.into()),
        ("Reason", grant.reason.clone().into()),
        ("Environment", dictionary(grant.environment.clone())),
    ])
}

pub(super) fn grant_interfaces(grant: &GrantView) -> BTreeMap<&'static str, Properties> {
    BTreeMap::from([(GRANT_INTERFACE, grant_properties(grant))])
}

pub(super) fn signal_for(signal: &Signal) -> zbus::Result<Message> {
    let properties_changed = |path: &str, interface: &str, changed: Properties| {
        let body = (interface, changed, Vec::<&str>::new());
        Message::signal(path, PROPERTIES, "PropertiesChanged")?.build(&body)
    };
    let change = match signal {
        Signal::Host { before, after } => {
            let [before, mut changed] = [before, after].map(|host| host_properties(host.clone()));
            changed.retain(|name, value| before.get(name) != Some(value));
            return properties_changed(PATH, NAME, changed);
        }
        Signal::Grant(change) => change,
    };
    match change {
        Change::Added(grant) => Message::signal(PATH, OBJECT_MANAGER, "InterfacesAdded")?
            .build(&(grant_path(grant.id), grant_interfaces(grant))),
        Change::Updated(grant) => {
            let mut changed = grant_properties(grant);
            changed.retain(|name, _| !["Handles", "Place"].contains(name));
            properties_changed(&grant_path(grant.id), GRANT_INTERFACE, changed)
        }
        Change::Notice(id, line) => {
            Message::signal(grant_path(*id), GRANT_INTERFACE, "Notice")?.build(&(line,))
        }
        Change::Removed(id) => Message::signal(PATH, OBJECT_MANAGER, "InterfacesRemoved")?
            .build(&(grant_path(*id), vec![GRANT_INTERFACE])),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shipped_xml_describes_the_properties_that_are_served() {
        let grant = r#"{"id":1,"name":"","source":"nix","uid":0,"state":"waiting","age_seconds":0,"needs":[],"held":{},
            "estimated":[],"groups":[],"units":{},"handles":{},"jobs":0,"paused":false,"overrides":[],"reason":"","environment":{}}"#;
        let served = [
            (Object::Governor, host_properties(HostView::default())),
            (Object::Grant(1), grant_properties(&serde_json::from_str(grant).unwrap())),
        ];
        for (object, properties) in served {
            let xml = object.introspect(std::iter::empty());
            assert_eq!(xml.matches("<property ").count(), properties.len());
            for (name, value) in properties {
                assert!(
                    xml.contains(&format!(
                        r#"<property name="{name}" type="{}""#,
                        value.value_signature()
                    )),
                    "{name}"
                );
            }
        }
    }
}

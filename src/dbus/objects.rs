//! The objects on the bus: their paths, properties, introspection and signals.

use std::collections::{BTreeMap, HashMap};

use governor::feature::Amounts;
use governor::scheduler::Id;
use zbus::Message;
use zbus::zvariant::{ObjectPath, OwnedObjectPath, Value};

use super::{GRANT_INTERFACE, GRANTS_PATH, INTERFACES, NAME, OBJECT_MANAGER, PATH, PROPERTIES};
use crate::agent::{Change, GrantView, HostView};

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
        let own = |xml: &'static str| {
            xml.split_once("<node>\n")
                .and_then(|(_, rest)| rest.strip_suffix("</node>\n"))
                .unwrap_or_default()
        };
        let child = |name: &dyn std::fmt::Display| format!("  <node name=\"{name}\"/>\n");
        let rest: String = match self {
            Self::Above(next) => child(&next),
            Self::Governor => {
                [include_str!("object-manager.xml"), own(INTERFACES[0].1), &child(&"grants")]
                    .concat()
            }
            Self::Grants => grants.map(|id| child(&id)).collect(),
            Self::Grant(_) => own(INTERFACES[1].1).to_owned(),
        };
        format!("<node>\n{}{rest}</node>\n", include_str!("standard-interfaces.xml"))
    }
}

pub(super) fn grant_path(id: Id) -> OwnedObjectPath {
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

/// Those that are not as they were `before`.
pub(super) fn host_properties(host: &HostView, before: Option<&HostView>) -> Properties {
    macro_rules! changed {
        ($($name:literal: $field:ident => $value:expr),+ $(,)?) => {
            [$(before.is_none_or(|before| before.$field != host.$field).then(|| {
                let $field = host.$field.clone();
                ($name, $value)
            })),+]
        };
    }
    let properties = changed![
        "Capacity": capacity => amounts(&capacity),
        "Remaining": remaining => amounts(&remaining),
        "Features": features => features.into(),
        "Waiting": waiting => waiting.into(),
        "Load": load => load.into(),
        "Overloaded": overloaded => overloaded.into(),
        "Accepting": accepting => accepting.into(),
        "Drained": drained => drained.into(),
        "Offer": offer => offer.into(),
        "Groups": groups => groups.into(),
        "Running": running => running.into(),
        "OverloadThreshold": overload_threshold => overload_threshold.unwrap_or(0.0).into(),
        "FreeDisk": free_disk => free_disk.into(),
        "MinimumFreeDisk": minimum_free_disk => minimum_free_disk.into(),
        "Pressure": pressure => dictionary(pressure),
        "Speed": speed => speed.into(),
        "Reason": reason => reason.into(),
    ];
    properties.into_iter().flatten().collect()
}

pub(super) fn grant_properties(grant: &GrantView) -> Properties {
    Properties::from([
        ("Id", grant.id.into()),
        ("Name", grant.name.clone().into()),
        ("Source", grant.source.name().into()),
        ("Uid", grant.uid.into()),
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

pub(super) fn signal_for(change: &Change) -> zbus::Result<Message> {
    let properties_changed = |path: &str, interface: &str, changed: Properties| {
        Message::signal(path, PROPERTIES, "PropertiesChanged")?.build(&(
            interface,
            changed,
            Vec::<&str>::new(),
        ))
    };
    match change {
        Change::Host { before, after } => {
            properties_changed(PATH, NAME, host_properties(after, Some(before)))
        }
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
            (Object::Governor, host_properties(&HostView::default(), None)),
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

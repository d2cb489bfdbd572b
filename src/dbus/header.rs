//! Checks a message's header before zbus parses it.

use zbus::names::{BusName, ErrorName, InterfaceName, MemberName, UniqueName};
use zbus::zvariant::serialized::{Context, Data};
use zbus::zvariant::{Endian, ObjectPath, Value};

pub(super) const HEADER_BYTES: usize = 16;
/// Where the array of fields begins, with its length.
const FIELDS: usize = 12;

/// The size of the rest of a message. Nothing, if this is not the start of one.
pub(super) fn bytes_after(header: [u8; HEADER_BYTES]) -> Option<u64> {
    let [order, _, _, version, b0, b1, b2, b3, _, _, _, _, f0, f1, f2, f3] = header;
    let read: fn([u8; 4]) -> u32 = match (order, version) {
        (b'l', 1) => u32::from_le_bytes,
        (b'B', 1) => u32::from_be_bytes,
        _ => return None,
    };
    Some(u64::from(read([f0, f1, f2, f3])).next_multiple_of(8) + u64::from(read([b0, b1, b2, b3])))
}

/// zbus takes any text for a name, and panics when it is later asked for one that is not valid.
pub(super) fn has_valid_names(message: &[u8]) -> bool {
    let order = if message.first() == Some(&b'B') { Endian::Big } else { Endian::Little };
    let data =
        Data::new(message.get(FIELDS..).unwrap_or_default(), Context::new_dbus(order, FIELDS));
    let is_valid = |field: &(u8, Value<'_>)| match field {
        (1, Value::ObjectPath(path)) => ObjectPath::try_from(path.as_str()).is_ok(),
        (2, Value::Str(name)) => InterfaceName::try_from(name.as_str()).is_ok(),
        (3, Value::Str(name)) => MemberName::try_from(name.as_str()).is_ok(),
        (4, Value::Str(name)) => ErrorName::try_from(name.as_str()).is_ok(),
        (6, Value::Str(name)) => BusName::try_from(name.as_str()).is_ok(),
        (7, Value::Str(name)) => UniqueName::try_from(name.as_str()).is_ok(),
        (code, _) => ![1, 2, 3, 4, 6, 7].contains(code),
    };
    data.deserialize::<Vec<(u8, Value<'_>)>>().is_ok_and(|(fields, _)| fields.iter().all(is_valid))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_with_a_colon_is_refused() {
        let call = zbus::Message::method_call("/a", "Fits").unwrap().build(&()).unwrap();
        let mut bytes = call.data().to_vec();
        assert!(has_valid_names(&bytes));
        let member = memchr::memmem::find(&bytes, b"Fits").unwrap();
        bytes[member + 2] = b':';
        assert!(!has_valid_names(&bytes));
    }
}

//! Fields that are added to a record after a release has stored it.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Error, SeqAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};

/// Reads an `Option` that older traces lack, because their record ends before it.
///
/// Such a field goes last in the record's own struct, and nowhere else: only a whole record has a
/// stored length.
///
/// ```
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Metric {
///     value: f64,
///     #[serde(deserialize_with = "dltop_trace::appended")]
///     unit: Option<String>,
/// }
/// ```
pub fn appended<'de, D, T>(fields: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    // Postcard stores an `Option` as a tag and a value. Reading them apart tells a record that
    // ends before the tag from one that is cut inside the value.
    fields.deserialize_tuple(2, TagAndValue(PhantomData))
}

struct TagAndValue<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for TagAndValue<T> {
    type Value = Option<T>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an optional value, or the end of the record")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut parts: A) -> Result<Option<T>, A::Error> {
        // Reading one byte fails only at the end of the record.
        match parts.next_element::<u8>() {
            Err(_) | Ok(None | Some(0)) => Ok(None),
            Ok(Some(1)) => parts.next_element(),
            Ok(Some(tag)) => Err(Error::invalid_value(Unexpected::Unsigned(tag.into()), &self)),
        }
    }
}

#[cfg(test)]
mod tests {
    use postcard::{from_bytes, to_stdvec};
    use serde::Serialize;

    use super::*;
    use crate::{Metric, NameId, Record, Timestamp};

    const METRIC: Metric = Metric { name: NameId(7), value: 0.5, time: Timestamp(1000) };

    /// `Metric`, as a later release might have it.
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Later {
        metric: Metric,
        #[serde(deserialize_with = "appended")]
        unit: Option<String>,
        #[serde(deserialize_with = "appended")]
        rank: Option<u32>,
    }

    fn later(unit: Option<&str>, rank: Option<u32>) -> Later {
        Later { metric: METRIC, unit: unit.map(str::to_owned), rank }
    }

    #[test]
    fn a_later_release_reads_the_fields_that_an_older_record_lacks_as_absent() {
        let mut stored = Vec::new();
        Record::from(METRIC).write_fields(&mut stored);
        assert_eq!(from_bytes(&stored), Ok(later(None, None)));
        stored.extend(to_stdvec(&Some("ms")).unwrap());
        assert_eq!(from_bytes(&stored), Ok(later(Some("ms"), None)));
    }

    #[test]
    fn both_releases_read_a_later_record() {
        let known = Record::from(METRIC);
        for record in [later(Some("ms"), Some(300)), later(None, Some(0)), later(None, None)] {
            let stored = to_stdvec(&record).unwrap();
            let mut read = None;
            Record::read_fields(known.code(), &stored, |record| read = Some(record.clone()))
                .unwrap();
            assert_eq!(read.as_ref(), Some(&known));
            assert_eq!(from_bytes(&stored), Ok(record));
        }
    }

    #[test]
    fn a_field_that_is_cut_or_mistagged_is_damage() {
        let start = to_stdvec(&METRIC).unwrap();
        for rest in [&[1][..], &[1, 2, b'm'], &[0, 1, 0x80], &[2]] {
            assert!(from_bytes::<Later>(&[&start, rest].concat()).is_err(), "{rest:?}");
        }
    }
}

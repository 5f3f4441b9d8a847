//! The fields of one event, as they are written.

use crate::json::{Cursor, Element, ParseError, token};

/// A field that is absent is empty.
#[derive(Default)]
pub(crate) struct Fields<'a> {
    pub phase: u8,
    pub start: i64,
    pub duration: u64,
    pub category: &'a [u8],
    pub name: &'a [u8],
    pub pid: &'a [u8],
    pub tid: &'a [u8],
    /// This and the fields below come from the event's `args`.
    pub label: &'a [u8],
    pub external_id: &'a [u8],
    pub record_id: &'a [u8],
    pub sequence: &'a [u8],
    pub correlation: &'a [u8],
    pub device: &'a [u8],
    pub stream: &'a [u8],
    pub step: &'a [u8],
    /// Dimensions, types and strides.
    pub shapes: [&'a [u8]; 3],
    pub memory: MemoryFields<'a>,
    /// The key by which XLA marks a kernel, a copy or a fill, or Kineto a collective.
    pub device_mark: &'a [u8],
}

/// The `args` of a `[memory]` event.
#[derive(Clone, Copy, Default)]
pub(crate) struct MemoryFields<'a> {
    pub address: &'a [u8],
    pub bytes: &'a [u8],
    pub allocated: &'a [u8],
    pub reserved: &'a [u8],
    pub device_type: &'a [u8],
    pub device: &'a [u8],
}

impl<'a> Element<'a> for Fields<'a> {
    const MARKER_KEY: &'static str = "\"ph\"";

    #[inline]
    fn parse(cursor: &mut Cursor<'a>) -> Result<Option<Self>, ParseError> {
        let mut fields = Self::default();
        let (mut phase, mut start, mut duration): (&[u8], &[u8], &[u8]) = (b"", b"", b"0");
        cursor.object(|cursor, key| {
            if key == b"args" && cursor.peek()? == b'{' {
                return cursor
                    .object(|cursor, key| cursor.value().map(|value| fields.argument(key, value)));
            }
            let value = cursor.value()?;
            match key {
                b"ph" => phase = value,
                b"ts" => start = value,
                b"dur" => duration = value,
                b"cat" => fields.category = value,
                b"name" => fields.name = value,
                b"pid" => fields.pid = value,
                b"tid" => fields.tid = value,
                _ => {}
            }
            Ok(())
        })?;
        let &[phase] = phase else { return Ok(None) };
        fields.phase = phase;
        if matches!(phase, b'X' | b'B' | b'E') || fields.name == b"[memory]" {
            let Some(start) = token::nanoseconds(start) else { return Ok(None) };
            // Profilers give an event that never ended a negative duration.
            let duration = token::nanoseconds(duration).and_then(|ns| ns.try_into().ok());
            fields.start = start;
            fields.duration = duration.unwrap_or(0);
        }
        Ok(Some(fields))
    }
}

impl<'a> Fields<'a> {
    #[inline(always)]
    fn argument(&mut self, key: &'a [u8], value: &'a [u8]) {
        match key {
            b"name" | b"op_name" | b"CallFrom" => self.label = value,
            b"External id" | b"external id" => self.external_id = value,
            b"Record function id" => self.record_id = value,
            b"Sequence number" => self.sequence = value,
            b"correlation" | b"correlation_id" => self.correlation = value,
            b"device" => self.device = value,
            b"stream" => self.stream = value,
            b"step_num" => self.step = value,
            b"Input Dims" | b"Input dims" => self.shapes[0] = value,
            b"Input type" => self.shapes[1] = value,
            b"Input Strides" => self.shapes[2] = value,
            b"Addr" => self.memory.address = value,
            b"Bytes" => self.memory.bytes = value,
            b"Total Allocated" => self.memory.allocated = value,
            b"Total Reserved" => self.memory.reserved = value,
            b"Device Type" => self.memory.device_type = value,
            b"Device Id" => self.memory.device = value,
            b"kernel_details" | b"memcpy_details" | b"memset_details" | b"Collective name" => {
                self.device_mark = key;
            }
            _ => {}
        }
    }
}

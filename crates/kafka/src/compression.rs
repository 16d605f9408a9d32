//! Decompresses a record batch, up to a limit.

use std::io::Read;

use crate::KafkaError;

/// Java's snappy stream begins with these bytes, and two versions of four bytes each.
const JAVA_SNAPPY_MAGIC: &[u8] = b"\x82SNAPPY\0";
const JAVA_SNAPPY_HEADER_BYTES: usize = 16;
const ZSTD_OUTPUT_TOO_SMALL: &str = "Destination buffer is too small";

/// Replaces the contents of `out`. `codec` is the number in a batch's attributes.
pub fn decompress(
    codec: u16,
    input: &[u8],
    limit: usize,
    out: &mut Vec<u8>,
) -> Result<(), KafkaError> {
    out.clear();
    match codec {
        1 => read_all(flate2::bufread::MultiGzDecoder::new(input), limit, out),
        2 => decompress_snappy(input, limit, out),
        3 => read_all(lz4_flex::frame::FrameDecoder::new(input), limit, out),
        4 => decompress_zstd(input, limit, out),
        _ => Err(KafkaError::UnsupportedCompressionType),
    }?;
    if out.len() > limit {
        return Err(KafkaError::MessageTooLarge);
    }
    Ok(())
}

fn read_all(decoder: impl Read, limit: usize, out: &mut Vec<u8>) -> Result<(), KafkaError> {
    let result = decoder.take(limit as u64 + 1).read_to_end(out);
    result.map(drop).map_err(|_| KafkaError::InvalidRecord)
}

/// A streaming decoder would allocate the window that the frame asks for, of up to 128 MiB.
fn decompress_zstd(input: &[u8], limit: usize, out: &mut Vec<u8>) -> Result<(), KafkaError> {
    out.reserve(limit);
    match zstd::zstd_safe::decompress(out, input) {
        Ok(_) => Ok(()),
        Err(code) if zstd::zstd_safe::get_error_name(code) == ZSTD_OUTPUT_TOO_SMALL => {
            Err(KafkaError::MessageTooLarge)
        }
        Err(_) => Err(KafkaError::InvalidRecord),
    }
}

/// librdkafka writes one block. Java writes a header, and then blocks after their lengths.
fn decompress_snappy(input: &[u8], limit: usize, out: &mut Vec<u8>) -> Result<(), KafkaError> {
    if !input.starts_with(JAVA_SNAPPY_MAGIC) {
        return append_snappy_block(input, limit, out);
    }
    let mut rest = input
        .get(JAVA_SNAPPY_HEADER_BYTES..)
        .ok_or(KafkaError::InvalidRecord)?;
    while !rest.is_empty() {
        let (len, after) = rest.split_first_chunk().ok_or(KafkaError::InvalidRecord)?;
        let (block, after) = after
            .split_at_checked(u32::from_be_bytes(*len) as usize)
            .ok_or(KafkaError::InvalidRecord)?;
        append_snappy_block(block, limit, out)?;
        rest = after;
    }
    Ok(())
}

fn append_snappy_block(block: &[u8], limit: usize, out: &mut Vec<u8>) -> Result<(), KafkaError> {
    let len = snap::raw::decompress_len(block).map_err(|_| KafkaError::InvalidRecord)?;
    let start = out.len();
    if len > limit - start {
        return Err(KafkaError::MessageTooLarge);
    }
    out.resize(start + len, 0);
    let result = snap::raw::Decoder::new().decompress(block, &mut out[start..]);
    result.map(drop).map_err(|_| KafkaError::InvalidRecord)
}

//! Finds the domain XML in one of libvirt's save images. A restore uses that XML, and not the
//! guest's definition.

use std::io::{self, BufRead, BufReader, Read};

use super::domain_xml::MAX_BYTES;

/// An image has the second magic while it is being written. Its XML is whole by then.
const MAGICS: [&[u8]; 2] = [b"LibvirtQemudSave", b"LibvirtQemudPart"];
/// The magic is followed by 19 numbers of 32 bits, the first of which is the version.
const HEADER_BYTES: usize = 16 + 19 * 4;
const LATEST_VERSION: u32 = 2;

/// The XML follows the header and ends at a NUL. It is never compressed. The error is `InvalidData`
/// for a file that is no save image at all.
pub fn domain_xml(image: impl Read) -> io::Result<String> {
    let mut image = BufReader::new(image);
    let mut header = Vec::new();
    image
        .by_ref()
        .take(HEADER_BYTES as u64)
        .read_to_end(&mut header)?;
    let numbers = MAGICS.iter().find_map(|magic| header.strip_prefix(*magic));
    let Some(version) = numbers.and_then(|numbers| numbers.first_chunk::<4>()) else {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "it is not a save image of libvirt's",
        ));
    };
    // libvirt reads an image of either byte order.
    let version = u32::from_le_bytes(*version).min(u32::from_be_bytes(*version));
    if version > LATEST_VERSION {
        return Err(io::Error::other(format!(
            "it is a save image of the unknown version {version}"
        )));
    }
    let mut xml = Vec::new();
    image.take(MAX_BYTES).read_until(0, &mut xml)?;
    if xml.pop() != Some(0) {
        return Err(io::Error::other(format!(
            "its XML is cut short, or larger than {MAX_BYTES} bytes"
        )));
    }
    Ok(String::from_utf8_lossy(&xml).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(magic: &str, version: [u8; 4], rest: &str) -> Vec<u8> {
        [magic.as_bytes(), &version, &[0; 18 * 4], rest.as_bytes()].concat()
    }

    #[test]
    fn the_xml_is_read_up_to_its_nul_in_either_byte_order() {
        for (magic, version) in [
            ("LibvirtQemudSave", [2, 0, 0, 0]),
            ("LibvirtQemudPart", [0, 0, 0, 1]),
        ] {
            let xml = domain_xml(&image(magic, version, "<domain/>\0<cookie/>\0QEVM")[..]);
            assert_eq!(xml.unwrap(), "<domain/>");
        }
    }

    #[test]
    fn an_image_that_cannot_be_understood_is_an_error() {
        for (bytes, cause) in [
            (Vec::new(), "not a save image"),
            (
                image("LibvirtQemudSave", [3, 0, 0, 0], "<domain/>\0"),
                "unknown version 3",
            ),
            (
                image("LibvirtQemudSave", [2, 0, 0, 0], "<domain>"),
                "cut short",
            ),
        ] {
            assert!(
                domain_xml(&bytes[..])
                    .unwrap_err()
                    .to_string()
                    .contains(cause),
                "{cause}"
            );
        }
    }
}

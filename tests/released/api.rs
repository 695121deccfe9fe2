//! A program that uses the Rust names of the first release.
#![allow(deprecated)]

use ringwright_runtime::{
    Algorithm, Backend, Call, Communicator, CommunicatorId, Config, Device, Joining,
};

const RING: &str = Algorithm::Ring.name();

/// The enum is not `non_exhaustive`, so a new variant would break this match.
fn is_flat(algorithm: Algorithm) -> bool {
    match algorithm {
        Algorithm::OneShot | Algorithm::TwoShot => true,
        Algorithm::Ring
        | Algorithm::Tree
        | Algorithm::HalvingDoubling
        | Algorithm::Pairwise
        | Algorithm::Hierarchical => false,
    }
}

#[test]
fn algorithms_keep_their_variants_and_names() {
    assert_eq!(RING.parse(), Ok(Algorithm::Ring));
    assert_eq!(format!("{:>9}", Algorithm::OneShot), " one-shot");
    assert_eq!(Algorithm::ALL.iter().filter(|&&each| is_flat(each)).count(), 2);
}

#[test]
fn renamed_items_keep_their_first_names() {
    let device = Device::open(Backend::Host, 0, Config::default()).unwrap();
    let id = CommunicatorId::unique();
    let joining: Joining = Communicator::begin(&device, id, 0, 1).unwrap();
    let communicator = joining.wait().unwrap();
    let stream = device.stream().unwrap();
    let input = device.upload(&[1u32, 2, 3]).unwrap();
    let output = device.zeros::<u32>(3).unwrap();
    communicator.enqueue(&stream, Call::all_to_all_uneven(&input, &[3], &output, &[3])).unwrap();
    assert_eq!(output.to_vec().unwrap(), [1, 2, 3]);
}

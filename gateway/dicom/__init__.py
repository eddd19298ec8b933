"""DICOM perimetry objects."""

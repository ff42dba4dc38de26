"""From a row of a file to a record, whatever its shape and however it spells "nothing"."""

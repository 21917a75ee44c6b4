"""Label tables: files that list an image's path and its labels on each row.

A table passes through these modules in order:

    formats/  parses the file into a `Grid` of text cells
    layout    finds the header, and the columns of paths and labels
    rows      reads each row, with the split and group that `columns` finds
    labels    splits cells into class names
    locator   finds the file that each path means
    reader    runs the steps above, and creates the samples

`discovery` finds the tables in a directory.
"""

"""The basics that every other package uses: the batch, errors, atomic files, the console and option groups."""

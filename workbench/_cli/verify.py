"""`workbench verify`: whether a server answers an export's samples as the models did here."""

import argparse

from workbench._base.files import as_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", type=as_path, metavar="DIR", help="the folder that an export wrote")
    add("url", metavar="URL", help="such as localhost:8000, https://host or grpc://host:8001")
    add("--token-file", type=as_path, metavar="FILE", help="holds the server's bearer token")
    add("--ca-file", metavar="FILE", help="certificates to trust in place of this machine's")


def run(args: argparse.Namespace) -> int:
    from workbench._deploy.samples import verify_export
    from workbench._triton.access import read_token

    token = args.token_file and read_token(args.token_file)
    verification = verify_export(args.directory, args.url, token=token, ca_file=args.ca_file)
    print(verification)
    return 0 if verification.passed else 1

"""The one request to S3 that pyarrow cannot make: writing a file only if it does not exist."""

from urllib.parse import parse_qsl, unquote, urlsplit

from raynas.errors import RaynasError


class ConditionalWriter:
    """An S3 client with the credentials and options of a `pyarrow.fs` URI, or AWS's defaults."""

    def __init__(self, uri: str, region: str) -> None:
        try:
            import boto3
        except ImportError:
            raise RaynasError("a run on S3 needs boto3: install raynas with its s3 extra") from None
        parts = urlsplit(uri)
        options = dict(parse_qsl(parts.query))
        endpoint = options.get("endpoint_override")
        if endpoint and "://" not in endpoint:
            endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
        self._client = boto3.client(
            "s3",
            region_name=region,
            endpoint_url=endpoint,
            aws_access_key_id=parts.username and unquote(parts.username),
            aws_secret_access_key=parts.password and unquote(parts.password),
        )

    def create(self, path: str, content: bytes) -> None:
        from botocore.exceptions import BotoCoreError, ClientError

        bucket, _, key = path.partition("/")
        try:
            self._client.put_object(Bucket=bucket, Key=key, Body=content, IfNoneMatch="*")
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] in (409, 412):
                raise FileExistsError(str(error)) from None
            raise OSError(str(error)) from None
        except BotoCoreError as error:
            raise OSError(str(error)) from None
